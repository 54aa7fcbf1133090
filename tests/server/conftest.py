import pytest

from tests.support.commands import serving


@pytest.fixture(scope="package")
def server(tiny, tmp_path_factory):
    """It is started from a folder that holds the user's own server.py and profiles/."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "server.py").write_text("raise SystemExit('the wrong server')")
    (folder / "profiles").mkdir()
    with serving(tiny(), "--parallel", 8, "--cache-clear-interval", 64, cwd=folder) as running:
        yield running
