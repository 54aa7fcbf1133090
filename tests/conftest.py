"""Options, markers and fixtures for all tests."""

import gc
import os
import runpy
import signal
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from launcher.engine.scheduling.scheduler import Scheduler
from tests.support.models import write_model

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--as-mac", action="store_true", help="take this machine for a 7 GiB Mac")


def pytest_configure(config):
    if config.getoption("--as-mac"):
        script = Path(__file__).parent / "support/as_mac/sitecustomize.py"
        paths = filter(None, [str(script.parent), os.getenv("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        runpy.run_path(str(script))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Mark a `slow_unless` test as slow, unless one of its parameters is named in the marker."""
    for item in items:
        if marker := item.get_closest_marker("slow_unless"):
            values = item.callspec.params.values()
            if not any(value in marker.args for value in values if isinstance(value, str)):
                item.add_marker("slow")


def pytest_runtest_setup(item):
    on_linux = sys.platform == "linux" and not item.config.getoption("--as-mac")
    if item.get_closest_marker("linux") and not on_linux:
        pytest.skip("needs Linux")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Run MLX on the CPU, and hide the user's settings and the model hub from every test."""
    import mlx.core as mx

    mx.set_default_device(mx.cpu)
    mx.disable_compile()
    # A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("LAUNCH_", "MLX_"))]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, against other tests
        patch.setenv("CXX", "")  # no CPU kernels: the portable path is what a Mac runs
        patch.setenv("COLUMNS", "120")
        yield


@pytest.fixture(scope="session", autouse=True)
def frozen_libraries():
    """Keep the imported modules out of every garbage collection, and nothing else.

    An engine thaws and collects the whole heap as it starts. With every test module imported, that
    would take a third of the tests' time.
    """
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(gc, "unfreeze", lambda: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def real_recover():
    """Make a failed step fail the test, since recovery would hide it behind a correct completion.

    The fixture's value is the real `Scheduler.recover`.
    """

    def forbidden(scheduler, message):
        pytest.fail(f"A step failed, and the test does not ask for `recovery`. {message}")

    recover = Scheduler.recover
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scheduler, "recover", forbidden)
        yield recover


@pytest.fixture
def recovery(real_recover, monkeypatch):
    """Let the engine recover from a failed step, as it does in a server."""
    monkeypatch.setattr(Scheduler, "recover", real_recover)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **changes)` writes a tiny random model once, and returns its folder."""

    @cache
    def model(family="dense", **changes):
        return write_model(tmp_path_factory.mktemp(family), family, **changes)

    return model


@pytest.fixture
def download(monkeypatch):
    """A function that fetches a real model, and skips the test if the hub cannot be reached."""
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    from launcher.checkpoint.files import WEIGHTS

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def folder_of(name):
        try:
            return snapshot_download(name, allow_patterns=["*.json", "*.txt", WEIGHTS])
        except (HfHubHTTPError, LocalEntryNotFoundError):
            pytest.skip("the hub cannot be reached")

    return folder_of
