"""Reading settings files: tolerated variations, errors, and the generated docs."""

import pytest

from launcher.errors import SettingsError
from launcher.settings.merge import merge
from launcher.settings.profiles import load_profile
from launcher.settings.reference import generated_files
from tests.support.commands import ROOT

CLEAN = 'extends = "cpu"\n[batch]\nmax_prefill = 2\n[allocator]\ncache_limit = "2GiB"\n'


def settings_of(path):
    return merge(profile.layer for profile in load_profile(str(path)).chain).settings


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("_", "-"),
        CLEAN.replace("= 2", '= "2"'),
        CLEAN.replace("2GiB", "2 gib").replace("cpu", "CPU"),
        CLEAN.replace("[batch]", "[Batch]").rstrip(),
    ],
)
def test_encoding_case_and_spelling_variations_give_the_same_settings(tmp_path, monkeypatch, text):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "clean.toml").write_text(CLEAN)
    (tmp_path / "mes réglages.toml").write_bytes(text.encode())
    assert settings_of("~/mes réglages.toml") == settings_of(tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"[batch]\nparalel = 2", "Did you mean batch.parallel?"),
        (b"parallel = 2", "Did you mean batch.parallel?"),
        (b'extend = "cpu"', "Did you mean extends?"),
        (b'[batch]\nextends = "cpu"', "above the first"),
        (b'extends = "gb10-122"', "Did you mean gb10-122g?"),
        (b'extends = "p.toml"', "p.toml -> p.toml"),
        (b'extends = ["cpu", "cuda"]', "extends"),
        (b"[memory]\nutilization = 0,9\n", "decimal comma"),
        (b"[memory]\nutilization = 90", "90% is 0.90"),
        (b"[memory]\nutilization = true", "not a number"),
        (b"[memory]\nhost_reserve = 4GiB", "in quotes"),
        (b"[batch]\nmax-queue = 1\nmax_queue = 2", "set twice"),
        (b'[hardware]\nmemroy = "8G"', "Did you mean memory?"),
        ('extends =\u00a0"cpu"'.encode(), "no-break space"),
        ("extends = \u201ccpu\u201d".encode(), "straight quotes"),
        (CLEAN.replace("\n", "\r").encode(), "LF or CRLF"),
        (f"```toml\n{CLEAN}```\n".encode(), "Markdown"),
        (b"format = 2", "reads format 1"),
        (b"hardware.memory = 80", "with a unit"),
        (b"batch = 3", "write [batch]"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        pytest.param(b"a = " + b"[" * 50_000, "nested too deeply", id="arrays"),
        pytest.param(b"a" + b".a" * 50_000 + b" = 1", "nested too deeply", id="keys"),
        pytest.param(b"#" * 300_000, "too large", id="large"),
        pytest.param(b"a = " + b"9" * 5000, "not valid TOML", id="digits"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, data, cause):
    (tmp_path / "p.toml").write_bytes(data)
    with pytest.raises(SettingsError) as raised:
        load_profile(str(tmp_path / "p.toml"))
    assert cause in str(raised.value)
    assert "p.toml" in str(raised.value)


def test_a_relative_path_is_relative_to_its_file(tmp_path):
    (tmp_path / "team/weights").mkdir(parents=True)
    (tmp_path / "team/base.toml").write_text('model.name = "weights"\nmodel.draft = "owner/name"')
    (tmp_path / "mine.toml").write_text('extends = "team/base.toml"')
    model = settings_of(tmp_path / "mine.toml").model
    assert (model.name, model.draft) == (str(tmp_path / "team/weights"), "owner/name")


def test_the_generated_docs_are_current():
    for path, text in generated_files(ROOT / "docs").items():
        assert path.read_text() == text, "run: python -m launcher.settings.reference docs"
