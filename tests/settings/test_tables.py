"""[models.NAME] tables in files and layers."""

import tomllib

import jsonschema
import pytest

from launcher import SettingsError
from launcher.settings.config import config_layers
from launcher.settings.layers import flag_layer
from launcher.settings.profiles import Header, load_profile
from launcher.settings.reference import json_schema
from launcher.settings.saving import layer_values, save_profile
from launcher.settings.tables import find_tables

TWO = """
batch.parallel = 6
[models.Coder-30B]
name = "org/coder"
pinned = true
[models."qwen3.5/small"]
name = "./small"
default = true
idle-timeout = 600
batch.parallel = 2
prompt_cache.limit = "1GiB"
"""


@pytest.fixture
def layer(tmp_path):
    def read(text):
        path = tmp_path / "settings.toml"
        path.write_text(text)
        return config_layers(path, False, {})[0]

    return read


def summary(layers):
    return {
        table.name: (table.resolved["model.name"].value, table.resolved["batch.parallel"].value)
        for table in find_tables(layers)
    }


def test_names_keep_their_spelling_and_a_table_overrides_its_file(layer, tmp_path):
    assert summary([layer(TWO)]) == {
        "Coder-30B": ("org/coder", 6),
        "qwen3.5/small": (str(tmp_path / "small"), 2),
    }
    flags = [
        (table.default, table.pinned, table.resolved["model.idle_timeout"].value)
        for table in find_tables([layer(TWO)])
    ]
    assert flags == [(False, True, None), (True, False, 600)]


def test_the_higher_layer_wins(layer):
    single_model = flag_layer({"model.name": "org/one"})
    two_models = layer(TWO)
    assert summary([two_models, single_model]) == {}
    assert summary([single_model, two_models]) == summary([two_models])
    assert summary([two_models, single_model, layer('models.new.name = "org/new"')]) == {
        "new": ("org/new", 6)
    }
    assert {
        parallel
        for _, parallel in summary([two_models, flag_layer({"batch.parallel": 3})]).values()
    } == {3}
    override = layer("[models.Coder-30B]\ndefault = true\nbatch.parallel = 9")
    assert [table.default for table in find_tables([two_models, override])] == [True, False]
    assert summary([two_models, override])["Coder-30B"] == ("org/coder", 9)


def test_the_first_is_the_default(layer):
    tables = find_tables([layer('models.b.name = "o/b"\nmodels.a.name = "o/a"')])
    assert [(table.name, table.default) for table in tables] == [("b", True), ("a", False)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("memory.budget_gib = 3", "belongs to the machine"),
        ("memory.utilization = 0.5", "belongs to the machine"),
        ('memory.host_reserve = "1G"', "belongs to the machine"),
        ("server.port = 1", r"Move it out of \[models.a\]"),
        ("kv.bits = 3", "models.a.kv.bits: 3 is not valid"),
        ("[models.b]\nname = 3", "models.b.name: 3 is not valid: it is not text in quotes"),
        ("idle_timeout = 0", "seconds above 0"),
        ("pinned = true\nidle_timeout = 5", "never unloaded"),
        ("pined = true", r"Did you mean pinned\?"),
        ('draft = "x"', r"Did you mean model.draft\?"),
        ('model.name = "x"', r"Did you mean name\?"),
        ('[model]\nname = "o/x"', "mutually exclusive"),
        ("[models.b]", "give each model a table"),
        ('[models]\nb = "o/b"', "give each model a table"),
        ("[models.b]\npinned = true", "models.b: it has no model"),
        ('[models.qwen3.5]\nname = "o/b"', r'needs quotes: \[models."qwen3.5"\]'),
        ('[models."a\\"\\nb"]\nname = "o/b"', "letters, digits"),
        ('default = true\n[models.b]\nname = "o/b"\ndefault = true', "is true as well"),
        ("".join(f'[models.m{n}]\nname = "o/m"\n' for n in range(12)), "there are 13"),
    ],
)
def test_a_bad_table_gets_its_cause(layer, text, cause):
    with pytest.raises(SettingsError, match=cause):
        find_tables([layer(f'[models.a]\nname = "o/a"\n{text}')])


def test_a_discovered_file_cannot_trust_remote_code_in_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launch.toml").write_text(f"{TWO}model.trust_remote_code = true")
    with pytest.raises(SettingsError, match="a discovered file may not"):
        config_layers(None, True, {"XDG_CONFIG_HOME": str(tmp_path)})


def test_a_saved_profile_keeps_the_tables_and_fits_the_schema(layer, tmp_path):
    layers = [flag_layer({"model.name": "org/one"}), layer(TWO)]
    path = tmp_path / "saved.toml"
    save_profile(path, load_profile("cpu"), Header(), layer_values(layers))
    assert summary([load_profile(str(path)).layer]) == summary(layers)
    for text in (TWO, path.read_text()):
        jsonschema.validate(tomllib.loads(text), json_schema())
    for bad in ("server.port = 1", "kv.bits = 3"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(tomllib.loads(TWO + bad), json_schema())
