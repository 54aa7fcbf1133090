"""The budget, and the settings that are derived from the machine alone."""

from dataclasses import replace

import pytest

from launcher.errors import SettingsError
from launcher.hardware.detect import detect, simulate
from launcher.reports.explain import explain
from launcher.settings.profiles import shipped_profiles
from launcher.settings.sizes import GIB
from tests.support import machines
from tests.support.plans import MACHINE, plan_for


@pytest.mark.parametrize(("fraction", "threshold"), [(95, 99), (90, 95)])
def test_the_budget_and_the_emergency_threshold(fraction, threshold):
    plan = plan_for(
        None, {"memory.utilization": fraction / 100}, profile="m-series-256g", hardware=None
    )
    assert plan.budget.bytes == 239143780352 * fraction // 100
    assert plan.budget.emergency_bytes == pytest.approx(256 * GIB * threshold / 100, abs=2)
    assert plan.settings.memory.wired_limit == plan.budget.bytes


def test_gib_are_rounded_up_and_beat_a_profiles_fraction():
    document = explain(plan_for(None, {"memory.budget_gib": "0.1"}, profile="gb10", hardware=None))
    assert document["budget"]["bytes"] == 107374183
    loser = document["settings"]["memory.utilization"]
    assert loser["value"] is None
    assert loser["overrides"][0] == {
        "value": 0.8,
        "layer": "profile",
        "where": "profiles/gb10.toml",
    }


def test_a_profile_for_other_hardware_runs_here_with_this_machines_limits():
    plan = plan_for(profile="gb10-122g")
    assert plan.budget.bytes == 15 * GIB
    assert (plan.settings.memory.host_reserve, plan.settings.cuda.graph_cache_size) == (GIB, None)
    assert plan.merged["batch.prefill_step"].where == "profiles/cpu.toml"
    assert "for NVIDIA GB10, and this is not one" in plan.warnings[0]
    assert plan.budget.arithmetic == "16.00 GiB pool - 1.00 GiB host reserve"


def test_a_users_budget_is_never_lowered():
    plan = plan_for(None, {"memory.budget_gib": 16})
    assert plan.budget.bytes == 16 * GIB
    assert any("available" in warning for warning in plan.warnings)
    with pytest.raises(SettingsError, match="more than the pool"):
        plan_for(None, {"memory.budget_gib": 16.1})


def test_the_page_cache_does_not_count_against_a_budget(tmp_path):
    hardware = detect(machines.gb10(tmp_path, free_gib=41, available_gib=115))
    plan = plan_for(None, {"memory.budget_gib": 80}, profile="gb10-122g", hardware=hardware)
    assert (plan.budget.bytes, plan.warnings) == (80 * GIB, ())


@pytest.mark.parametrize("name", shipped_profiles())
def test_every_shipped_profile_suits_its_own_machine(name):
    plan = plan_for(profile=name, hardware=None)
    assert plan.warnings == ()
    assert 0 < plan.settings.allocator.cache_limit < plan.budget.bytes < plan.hardware.pool_bytes
    clears = plan.hardware.family in ("m-series", "strix-halo")
    assert plan.settings.allocator.clear_interval == (256 if clears else 0)


@pytest.mark.parametrize("name", shipped_profiles())
def test_the_defaults_warn_on_a_busy_machine_and_not_on_an_idle_one(tiny, name):
    installed_gib = {"strix-halo-64g": 64, "strix-halo-128g": 128}.get(name, 0)
    declared = replace(simulate(shipped_profiles()[name]), installed_bytes=installed_gib * GIB)

    def warnings(available_share):
        available_bytes = int(declared.pool_bytes * available_share)
        hardware = replace(declared, simulated=False, available_bytes=available_bytes, openblas="x")
        return plan_for(tiny(), profile=name, hardware=hardware).warnings

    assert warnings(0.8) == ()
    (warning,) = warnings(0.4)
    assert "available now" in warning


@pytest.mark.parametrize("gib", [2, 4, 8])
def test_the_defaults_give_no_warning_on_a_small_idle_machine(gib):
    sizes = {"device_bytes": gib * GIB, "pool_bytes": gib * GIB}
    hardware = replace(MACHINE, **sizes, available_bytes=gib * GIB * 85 // 100, openblas="x")
    assert plan_for(hardware=hardware).warnings == ()


@pytest.mark.parametrize(
    "overrides", [{"batch.enabled": False, "batch.parallel": 8}, {"batch.parallel": 1}]
)
def test_opting_out_of_batching_is_complete(overrides):
    batch = plan_for(None, overrides).settings.batch
    assert (batch.parallel, batch.max_prefill) == (1, 1)


def test_a_setting_of_another_backend_is_not_shown_as_applied():
    plan = plan_for(None, {"memory.wired_limit": "1GiB"})
    assert plan.settings.memory.wired_limit is None
    assert any("has no effect on cpu" in warning for warning in plan.warnings)


def test_the_key_is_masked_at_every_layer():
    plan = plan_for(
        None, {"server.api_key": "hunter2"}, environ={"LAUNCH_SERVER__API_KEY": "hunter3"}
    )
    assert "hunter" not in f"{explain(plan)} {plan!r}"


def test_values_that_are_probably_mistakes_get_a_warning():
    warnings = " ".join(
        plan_for(None, {"memory.host_reserve": 8, "server.host": "0.0.0.0"}).warnings
    )
    assert "Did you mean 8GiB?" in warnings
    assert "needs an API key" in warnings
