"""Compatibility with the flags, profiles and JSON output of release 0.1.0.

That release's files are in tests/released, with long lists cut short.
"""

import json
import shutil
import tomllib

import click
import pytest

from launcher.cli.main import launch as command
from tests.support.commands import ROOT, launch

pytestmark = pytest.mark.e2e


RELEASED = ROOT / "tests/released/0.1.0"
SMALL = ("--prompt-tokens", 40, "--max-tokens", 6)
RUNS = {
    "explain": ("--gpu-memory-utilization-gb", 2),
    "bench": (*SMALL, "--clients", 2, "--repeats", 1),
    "tune": (*SMALL, "--clients", 2, "--repeats", 1, "--sweep", "parallel=1,2"),
    "soak": (*SMALL, "--duration", 2),
}
# The keys inside these objects depend on the machine, or on how a run went.
VARYING = ("environment", "outcomes", "overrides")


def released(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def keys_of(value, path=""):
    """Return the path of every key in a JSON value. The items of a list share one path."""
    if isinstance(value, list):
        return {path}.union(*(keys_of(child, path) for child in value))
    if not isinstance(value, dict) or path.endswith(VARYING):
        return {path}
    return {path}.union(*(keys_of(child, f"{path}/{key}") for key, child in value.items()))


@pytest.fixture
def folder(tiny, tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tiny").symlink_to(tiny())
    return tmp_path


def explained(folder, *arguments):
    """Return the settings that `launch explain` takes from a profile or a config file."""
    settings = json.loads(launch("explain", "--json", *arguments, cwd=folder).stdout)["settings"]
    return {
        key: setting
        for key, setting in settings.items()
        if setting["layer"] in ("profile", "config")
    }


def test_every_command_and_flag_is_still_there():
    for words, flags in released("flags").items():
        subcommand = command
        for word in words.split()[1:]:
            subcommand = subcommand.commands[word]
        params = subcommand.get_params(click.Context(subcommand))
        assert {flag for param in params for flag in [*param.opts, *param.secondary_opts]} >= {
            *flags
        }


@pytest.mark.parametrize("name", ["saved.toml", "tuned.toml"])
def test_every_setting_of_a_released_profile_is_applied(folder, name):
    assert launch("check", "--strict", name, cwd=folder).returncode == 0
    written = tomllib.loads((folder / name).read_text())
    tables = [key for key, value in written.items() if isinstance(value, dict)]
    keys = {
        f"{table}.{key}"
        for table in tables
        if table not in ("hardware", "evidence")
        for key in written[table]
    }
    applied = explained(folder, "--simulate", "--profile", name)
    assert {key for key, setting in applied.items() if setting["where"].endswith(name)} == keys


def test_the_released_settings_are_a_valid_config_file(folder):
    values = {key: setting["value"] for key, setting in released("explain")["settings"].items()}
    values = {key: value for key, value in values.items() if value is not None}
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in values.items())
    (folder / "launch.toml").write_text("".join(lines))
    applied = explained(folder, "--simulate", "--profile", "cpu")
    assert applied.pop("model.name")["value"].endswith(values.pop("model.name"))
    assert {key: setting["value"] for key, setting in applied.items()}.items() >= values.items()


@pytest.mark.linux
@pytest.mark.parametrize("name", RUNS)
def test_json_only_gains_keys(folder, name):
    done = launch(name, "--json", "--model", "tiny", *RUNS[name], cwd=folder)
    assert keys_of(released(name)) - keys_of(json.loads(done.stdout)) == set()
