"""Parsing values, and the priority of the layers."""

import pytest

from launcher.errors import SettingsError
from launcher.planner import Planner
from launcher.settings.config import config_layers
from launcher.settings.layers import environment_layers, flag_layer
from launcher.settings.merge import merge
from launcher.settings.sizes import GIB, parse_size
from tests.support.plans import plan_for


def in_each_source(tmp_path, values):
    """Return loaders of the same values from a file, variables and flags, by error prefix."""
    path = tmp_path / "mine.toml"
    path.write_text("".join(f'{key} = "{value}"\n' for key, value in values.items()))
    variables = {"LAUNCH_" + key.upper().replace(".", "__"): value for key, value in values.items()}
    return {
        str(path): lambda: merge(config_layers(path, False, {})),
        "LAUNCH_": lambda: merge(environment_layers(variables)),
        "--": lambda: merge([flag_layer(values)]),
    }


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4G", 4 * GIB),
        ("4 gib", 4 * GIB),
        ("4Gb", 4 * 10**9),
        ("1.5k", 1536),
        ("0", 0),
        ("123", 123),
        ("0.1MiB", 104858),
        ("2\u00a0TB", 2 * 10**12),
    ],
)
def test_one_parser_gives_the_same_bytes_everywhere(tmp_path, text, size):
    assert parse_size(text) == size
    for load in in_each_source(tmp_path, {"allocator.cache_limit": text}).values():
        assert load().settings.allocator.cache_limit == size


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("memory.utilization", "90", "90% is 0.90"),
        ("memory.utilization", "0,9", "comma"),
        ("memory.utilization", "0", "above 0 and at most 1"),
        ("memory.utilization", "1.5", "above 0 and at most 1"),
        ("memory.utilization", "nan", "above 0 and at most 1"),
        ("memory.budget_gib", "-4", "GiB above 0"),
        ("memory.budget_gib", "inf", "GiB above 0"),
        ("allocator.cache_limit", "4 gigs", "such as 4GiB"),
        ("allocator.cache_limit", "1.5", "without a unit"),
        ("batch.parallel", "0", "1 or more"),
        ("batch.enabled", "maybe", "true or false"),
        ("kv.bits", "5", "2, 4 or 8"),
    ],
)
def test_an_error_names_the_source_the_key_the_value_and_the_fix(tmp_path, key, value, cause):
    for where, load in in_each_source(tmp_path, {key: value}).items():
        with pytest.raises(SettingsError) as raised:
            load()
        assert str(raised.value).startswith(where)
        assert all(part in str(raised.value) for part in (key, repr(value), cause))


@pytest.mark.parametrize(
    "key", ["model.name", "model.draft", "model.adapter", "prompt_cache.dir", "server.host"]
)
def test_an_unquoted_number_is_refused_as_a_name(tmp_path, key):
    path = tmp_path / "mine.toml"
    for value in ("0", "3.10", "true"):
        path.write_text(f"{key} = {value}")
        with pytest.raises(SettingsError, match=f"{key}: .* it is not text in quotes"):
            config_layers(path, False, {})
    path.write_text(f'{key} = "3.10"')
    assert config_layers(path, False, {})[0][key].value.endswith("3.10")


def test_the_two_budgets_conflict_within_one_source(tmp_path):
    both = {"memory.utilization": "0.5", "memory.budget_gib": "4"}
    for load in in_each_source(tmp_path, both).values():
        with pytest.raises(SettingsError, match=r"0\.5 conflicts with memory\.budget_gib = 4"):
            load()


@pytest.mark.parametrize(
    ("low", "high"), [("utilization", "budget_gib"), ("budget_gib", "utilization")]
)
def test_a_higher_budget_replaces_a_lower_one_of_either_kind(low, high):
    lower = environment_layers({f"LAUNCH_MEMORY__{low.upper()}": "0.5"})
    resolved = merge([*lower, flag_layer({f"memory.{high}": "0.75"})])
    assert getattr(resolved.settings.memory, high) == 0.75
    assert [origin.value for origin in resolved.history[f"memory.{low}"]][:2] == [None, 0.5]


def test_the_five_layers_and_falsy_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.toml").write_text(
        'extends = "cpu"\nbatch.parallel = 2\nallocator.clear_interval = 256'
    )
    (tmp_path / "mlx-launcher").mkdir()
    (tmp_path / "mlx-launcher/config.toml").write_text("batch.parallel = 3")
    (tmp_path / "launch.toml").write_text(
        "batch.parallel = 5\nallocator.clear_interval = 0\nprompt_cache.enabled = false"
    )
    environ = {
        "LAUNCH_BATCH__PARALLEL": "6",
        "LAUNCH_PROFILE": "p.toml",
        "XDG_CONFIG_HOME": str(tmp_path),
    }
    plan = Planner.gather({"batch.parallel": 7}, environ=environ).plan(size_default_model=False)
    history = [(origin.value, origin.layer) for origin in plan.merged.history["batch.parallel"]]
    assert history[:5] == [(7, "cli"), (6, "env"), (5, "config"), (3, "config"), (2, "profile")]
    assert history[-1] == (4, "default")
    assert (plan.settings.allocator.clear_interval, plan.settings.prompt_cache.enabled) == (
        0,
        False,
    )
    assert config_layers(None, False, environ) == []


@pytest.mark.parametrize("line", ["model.trust_remote_code = true", 'server.host = "0.0.0.0"'])
def test_only_a_named_file_may_trust_code_or_expose_the_server(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launch.toml").write_text(line)
    with pytest.raises(SettingsError, match="a discovered file may not"):
        config_layers(None, True, {})
    assert len(config_layers(tmp_path / "launch.toml", True, {})) == 1


def test_an_operators_mlx_variable_beats_every_file():
    environ = {"MLX_CUDA_GRAPH_CACHE_SIZE": "2", "MLX_ENABLE_CACHE_THRASHING_CHECK": "1"}
    usual, overridden = (
        plan_for(profile="cuda", hardware=None, environ=variables) for variables in ({}, environ)
    )
    names = [*environ, "MLX_CUDA_SDPA_CACHE_SIZE"]
    assert [usual.engine_environ[name] for name in names] == ["2000", "0", "2000"]
    assert [
        (overridden.environment[name].value, overridden.environment[name].layer) for name in names
    ] == [
        ("2", "env"),
        ("1", "env"),
        ("2000", "default"),
    ]
    with pytest.raises(SettingsError, match="MLX_CUDA_GRAPH_CACHE_SIZE"):
        environment_layers({"MLX_CUDA_GRAPH_CACHE_SIZE": "0"})
