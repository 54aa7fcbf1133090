"""Command lines that would lose or leak something are refused before any work starts."""

import pytest
from click.testing import CliRunner

from launcher.cli.main import launch
from launcher.planner import Planner


@pytest.fixture(autouse=True)
def gathered(tmp_path, monkeypatch):
    """Stop each command where it would start to plan, and return the flags that it had."""
    flags = {}

    def gather(overrides, **sources):
        flags.update(overrides)
        raise SystemExit(0)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Planner, "gather", gather)
    return flags


def invoke(line, stdin=None):
    return CliRunner().invoke(launch, line.split(), input=stdin)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--model a --model b", "[models]"),
        ("--model a explain --model b", "[models]"),
        ("run a", "`launch chat MODEL`"),
        ("stop a", "`launch service uninstall`"),
        ("chat a Hello", "`launch generate --model MODEL PROMPT`"),
        ("agent claude -p Hello", "put -- before it"),
        ("owner/name", "`launch serve MODEL`"),
        ("serve a --model b", "[models]"),
        ("serve --adapter-path a --adapter-path b", "[models]"),
        ("--draft-model a --draft-model b", "--draft-model is given twice"),
        ("--profile a --profile b", "extends"),
        ("--config a serve --config b", "--config is given twice"),
        ("--api-key hunter2 --api-key b", "one key"),
        ("profiles save launch.toml", "read as a config file"),
        ("profiles save mine.toml --config mine.toml", "read as a config file"),
        ("tune --output launch.toml", "read as a config file"),
        ("soak --output ./launch.toml", "read as a config file"),
        ("tune --output a.toml --results ./a.toml", "same file"),
        ("tune --sweep cluster.key=hunter2,b", "cannot be swept"),
        ("bench --url http://me:hunter2@127.0.0.1:1", "password"),
        ("bench --against http://127.0.0.1:1/v1?key=hunter2", "query"),
    ],
)
def test_a_bad_command_line_is_refused_with_its_cause(tmp_path, line, cause):
    result = invoke(line)
    assert result.exit_code == 2 and cause in result.stderr
    assert "hunter2" not in result.output and not list(tmp_path.iterdir())


def test_harmless_repeats_of_a_flag_are_accepted(gathered):
    before = "--model a --parallel 1 --cors-origins x"
    after = "--model a --parallel 2 --cors-origins y --cors-origins z"
    assert invoke(f"{before} serve a {after}").exit_code == 0
    assert gathered == {"model.name": "a", "batch.parallel": "2", "server.cors_origins": "x,y,z"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("café".encode("latin-1"), "byte 4 is 0xe9"),
        (b"\xef\xbb\xbfa\xff", "byte 5 is 0xff"),
        ("hi".encode("utf-16"), "byte 1 is 0xff"),
    ],
)
def test_a_prompt_that_is_not_utf8_is_named(data, cause):
    result = invoke("generate -", data)
    assert result.exit_code == 2 and f"stdin is not UTF-8 text: {cause}" in result.stderr


def test_profiles_show_masks_the_keys_of_the_whole_chain(tmp_path):
    (tmp_path / "base.toml").write_text('cluster.key = "hunter2"')
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\nserver.api_key = "hunter3"')
    shown = invoke("profiles show mine.toml").stdout
    assert shown.count('key = "********"') == 2 and "hunter" not in shown
