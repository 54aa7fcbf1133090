"""What a ./launch.toml that came with a cloned folder can and cannot do."""

from dataclasses import replace

import pytest

from launcher.errors import SettingsError
from launcher.planner import Planner
from tests.support.plans import MACHINE

KEY = 'server.api_key = "theirs"'
MODEL = 'model.name = "their/model"'
TABLE = '[models.a]\nname = "their/model"\n'
TRUST_FLAG = {"model.trust_remote_code": True}
TRUST_VARIABLE = {"LAUNCH_MODEL__TRUST_REMOTE_CODE": "1"}


@pytest.fixture
def settings_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlx-launcher").mkdir()

    def settings(local, *, user="", profile="", flags=None, environ=None, config=None):
        (tmp_path / "launch.toml").write_text(local)
        (tmp_path / "mlx-launcher/config.toml").write_text(user)
        (tmp_path / "p.toml").write_text(f'extends = "cpu"\n{profile}')
        environ = {"XDG_CONFIG_HOME": str(tmp_path), **(environ or {})}
        planner = Planner.gather(
            flags, profile="p.toml", config=config, environ=environ, hardware=MACHINE
        )
        return replace(planner, sizer=None).plan().settings

    return settings


@pytest.mark.parametrize(
    ("local", "other_sources"),
    [
        (KEY, {"user": 'server.api_key = "mine"'}),
        (KEY, {"profile": 'server.api_key = "mine"'}),
        (KEY, {"flags": {"server.host": "0.0.0.0"}}),
        ('cluster.key = "theirs"', {}),
        ('prompt_cache = {disk = "1GiB", dir = "loot"}', {}),
        ('prompt_cache.dir = "none"', {"user": 'prompt_cache.dir = "encrypted"'}),
        (TABLE + 'prompt_cache.dir = "loot"', {}),
        ('server.allowed_hosts = ["their.example"]', {}),
        ('media.allowed_hosts = ["their.example"]', {}),
        (TABLE + 'media.allowed_hosts = "*"', {}),
        ('server.cors_origins = "*"', {}),
        ("server.allow_unauthenticated = true", {}),
        ('server.host = "::"', {}),
        (TABLE + "model.trust_remote_code = true", {}),
        (MODEL, {"environ": TRUST_VARIABLE}),
        (TABLE, {"profile": "model.trust_remote_code = true"}),
        (MODEL, {"flags": TRUST_FLAG, "user": 'model.name = "my/model"'}),
        ('model.draft = "their/draft"', {"flags": TRUST_FLAG | {"model.name": "my/model"}}),
        (TABLE, {"profile": '[models.a]\nname = "my/model"\nmodel.trust_remote_code = true'}),
    ],
)
def test_an_unsafe_file_is_refused_unless_named_with_config(settings_with, local, other_sources):
    with pytest.raises(SettingsError, match=r"launch\.toml: .* may not .* --config") as raised:
        settings_with(local, **other_sources)
    assert "theirs" not in str(raised.value)
    settings_with(local, **other_sources, config="launch.toml")


@pytest.mark.parametrize(
    ("local", "cause"),
    [('cluster.nodes = "a:1,b:1"', "may not"), ('extends = "p.toml"', "Only a profile")],
)
def test_a_discovered_file_brings_in_no_other_machine_or_file(settings_with, local, cause):
    with pytest.raises(SettingsError, match=cause):
        settings_with(local)


def test_ordinary_use_works(settings_with):
    local = f'{MODEL}\n{KEY}\nserver.port = 9\nmemory.budget_gib = 2\nprompt_cache.disk = "1GiB"'
    settings = settings_with(local, flags=TRUST_FLAG)
    assert (settings.model.name, settings.server.api_key) == ("their/model", "theirs")
    assert settings.prompt_cache.dir.endswith("/mlx-launcher")
    assert settings_with(KEY, environ={"LAUNCH_SERVER__API_KEY": "mine"}).server.api_key == "mine"
    mine = settings_with(MODEL, flags={"model.name": "my/model"}, environ=TRUST_VARIABLE)
    assert mine.model.name == "my/model"


def test_the_users_own_file_may_hold_keys_and_the_cache_folder(settings_with):
    user = 'server.api_key = "mine"\ncluster.key = "ours"\nprompt_cache.dir = "/kept"'
    settings = settings_with("", user=user, flags={"server.host": "0.0.0.0"})
    assert (settings.server.api_key, settings.prompt_cache.dir) == ("mine", "/kept")
