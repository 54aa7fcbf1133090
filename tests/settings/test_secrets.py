"""Secrets are never lost, made more widely readable, printed or silently ignored."""

import json
import os
import stat

import pytest

from launcher import atomic
from launcher.errors import LaunchError, SettingsError
from launcher.reports.explain import explain
from launcher.settings.layers import environment_layers, flag_layer, unknown_variables
from launcher.settings.merge import merge
from launcher.settings.profiles import SHIPPED_FOLDER, Header, load_profile
from launcher.settings.saving import save_profile
from tests.support.plans import plan_for

WITH_KEY = '# mine\nextends = "cpu"\n[server]\napi_key = "hunter2"\n'


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def write(path, text, mode=0o600):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def save(path, parallel=2, parent="cpu"):
    save_profile(path, load_profile(str(parent)), Header(), {"batch.parallel": parallel})


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_saving_keeps_the_mode_the_key_and_every_earlier_version(tmp_path, mode):
    path = write(tmp_path / "mine.toml", WITH_KEY, mode)
    versions = []
    for parallel in (2, 3, 4):
        versions.append(path.read_text())
        save(path, parallel)
    save(path, 4)
    backups = sorted(tmp_path.glob("*.bak*"))
    assert [backup.read_text() for backup in backups] == versions
    assert [mode_of(file) for file in tmp_path.iterdir()] == [mode] * 4
    layer = load_profile(str(path)).layer
    assert (layer["server.api_key"].value, layer["batch.parallel"].value) == ("hunter2", 4)


def test_saving_through_a_link_keeps_the_link_and_finds_the_parent(tmp_path):
    target = write(tmp_path / "private/mine.toml", WITH_KEY)
    parent = write(tmp_path / "base.toml", 'extends = "cpu"')
    link = tmp_path / "link.toml"
    link.symlink_to(target)
    save(link, parent=parent)
    assert link.is_symlink() and mode_of(target) == 0o600
    assert list(tmp_path.rglob("*.bak")) == [tmp_path / "private/mine.toml.bak"]
    assert [load_profile(str(path)).parent.path for path in (link, target)] == [parent] * 2


def test_a_profile_is_not_saved_where_it_would_break_later_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for path in (
        tmp_path / "launch.toml",
        tmp_path / "Launch.TOML",
        tmp_path / "mlx-launcher/config.toml",
        SHIPPED_FOLDER / "mine.toml",
    ):
        with pytest.raises(SettingsError, match="Choose another name"):
            save(path)
    assert not list(tmp_path.iterdir())


def test_a_pipe_is_written_to_and_a_loop_of_links_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    atomic.write_text(tmp_path / "pipe", "result")
    assert os.read(reader, 100) == b"result"
    os.close(reader)
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(LaunchError, match="symbolic links"):
        save(tmp_path / "loop")


@pytest.mark.parametrize(
    "text",
    [
        '[server]\napi_key = "hunter2"',
        "[Server]\nAPI-Key='hunter2 # hunter2'",
        'server = { "api_key" = "a\\"hunter2", port = 1 }',
        'server.api_key = """\nhun\\\n  ter2"""',
        "server.api_key = '''hunter2'''",
        'server.api_key = "\\u0068unter2"',
        "server.api_key = 20_202_020",
        '[cluster]\r\nkey = "hunter2"\r\n',
        '# api_key = "hunter2"',
        '# Send "Bearer hunter2".\nserver.api_key = "hunter2"',
    ],
)
def test_a_profile_is_shown_without_its_keys(tmp_path, text):
    path = write(tmp_path / "p.toml", f"batch.parallel = 2 # why\n{text}")
    shown = load_profile(str(path)).masked_text()
    assert shown.startswith("batch.parallel = 2 # why\n") and "********" in shown
    assert "ter2" not in shown and "202" not in shown


@pytest.mark.parametrize(
    "text",
    [
        "[server]\napi_key: hunter2==",
        "[server]\napi_key = 1,2hunter2",
        "[server]\napi_key = hunter2",
        '[server]\napi_key = ["hunter2"]',
        '[server]\napikey = "hunter2"',
        '[[cluster.nodes]]\naddress = "a:1"\n[[cluster.nodes]]\naddress = "b:1"\nkey = "hunter2"',
        '[[hardware]]\napi_key = "hunter2"',
        '[evidence]\nmodel = "m"\napi_key = "hunter2"',
        '[evidence]\nserver.host = "hunter2"',
    ],
)
def test_a_misplaced_key_is_an_error_that_does_not_quote_it(tmp_path, text):
    with pytest.raises(SettingsError) as raised:
        load_profile(str(write(tmp_path / "p.toml", text)))
    assert "hunter2" not in str(raised.value)


def test_a_plan_shows_no_key_of_any_layer(tiny):
    environ = {"LAUNCH_SERVER__API_KEY": "hunter2-lost", "MLX_SERVER_API_KEY": "hunter2-other"}
    plan = plan_for(
        tiny(), {"server.api_key": "hunter2", "cluster.key": "hunter2"}, environ=environ
    )
    assert plan.settings.server.api_key == "hunter2"
    assert "hunter2" not in json.dumps(explain(plan)) + repr(plan)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("LAUNCH_API_KEY", "SERVER__API_KEY"),
        ("LAUNCH_APIKEY", "SERVER__API_KEY"),
        ("LAUNCH_KEY", "SERVER__API_KEY"),
        ("LAUNCH_AUTH_TOKEN", "SERVER__API_KEY"),
        ("LAUNCH_SERVER_API_KEY", "SERVER__API_KEY"),
        ("LAUNCH_SEVER__API_KEY", "SERVER__API_KEY"),
        ("LAUNCH_SERVER__API_KEY_FILE", "SERVER__API_KEY"),
        ("launch_server__api_key", "SERVER__API_KEY"),
        ("LAUNCHER_API_KEY", "SERVER__API_KEY"),
        ("MLX_LAUNCHER_API_KEY", "SERVER__API_KEY"),
        ("LAUNCH_CLUSTER_KEY", "CLUSTER__KEY"),
        ("LAUNCH_CLUSTER__SECRET", "CLUSTER__KEY"),
        ("LAUNCH_HOST", "SERVER__HOST"),
        ("LAUNCH_ALLOWED_HOSTS", "SERVER__ALLOWED_HOSTS"),
        ("LAUNCH_SERVER__CORS_ORIGIN", "SERVER__CORS_ORIGINS"),
        ("LAUNCH_TRUST_REMOTE_CODE", "MODEL__TRUST_REMOTE_CODE"),
        ("LAUNCH_PROMPT_CACHE_DIR", "PROMPT_CACHE__DIR"),
        ("LAUNCH_MEMORY_BUDGET_GB", "MEMORY__BUDGET_GIB"),
    ],
)
def test_a_near_miss_of_a_safety_setting_is_an_error(name, meant):
    with pytest.raises(SettingsError, match=f"^{name}: .* Rename it to LAUNCH_{meant},") as raised:
        environment_layers({name: "hunter2"})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "name", ["LAUNCH_DARKLY_API_KEY", "LAUNCH_DIR", "LAUNCH_SERVER_PORT", "LAUNCH_BATCH_PARALLEL"]
)
def test_other_unknown_variables_only_warn(name):
    assert environment_layers({name: "1"}) == [{}, {}]
    assert len(unknown_variables({name: "1"})) == 1


def test_the_variables_of_a_kubernetes_service_are_no_near_misses():
    environ = {"LAUNCH_SERVICE_HOST": "10.0.0.1", "MLX_LAUNCHER_SERVICE_HOST": "10.0.0.2"}
    assert plan_for(environ=environ).settings.server.host == "127.0.0.1"


def test_a_near_miss_that_was_copied_to_the_right_name_passes():
    environ = {"LAUNCH_API_KEY": "hunter2", "LAUNCH_SERVER__API_KEY": "hunter2"}
    assert merge(environment_layers(environ)).settings.server.api_key == "hunter2"


@pytest.mark.parametrize(("value", "cause"), [("", "empty"), (" ", "empty"), ("********", "mask")])
@pytest.mark.parametrize("key", ["server.api_key", "cluster.key"])
def test_an_empty_or_masked_key_is_an_error_in_every_source(tmp_path, key, value, cause):
    variable = "LAUNCH_" + key.upper().replace(".", "__")
    for load in (
        lambda: environment_layers({variable: value}),
        lambda: flag_layer({key: value}),
        lambda: load_profile(str(write(tmp_path / "p.toml", f'{key} = "{value}"'))),
    ):
        with pytest.raises(SettingsError, match=f"{key}: .*{cause}"):
            load()
