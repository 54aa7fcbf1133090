"""What the CUDA driver holds beside MLX's buffers: cached graphs, and the slack of its pool."""

from dataclasses import replace

import pytest

from launcher.engine.protocol.config import EngineConfig
from launcher.engine.scheduling.memory_monitor import MemoryMonitor
from launcher.hardware.gauge import Reading
from launcher.settings.sizes import GIB, KIB, MIB
from launcher.tuning.candidates import axes
from launcher.tuning.workloads import Workload
from tests.support.plans import plan_for
from tests.support.pooling_models import write_embedder


def graph_line(plan):
    return next(line for line in plan.model.ledger if line.name == "CUDA graphs")


@pytest.mark.parametrize("profile", ["cuda", "gb10-122g"])
def test_the_ledger_charges_a_full_graph_cache(tiny, profile):
    def plan_with(graphs, operations):
        flags = {"cuda.graph_cache_size": graphs, "mlx.max_ops_per_buffer": operations}
        return plan_for(tiny(), flags | {"cuda.graphs": True}, profile=profile, hardware=None)

    plan = plan_with(100, 10)
    size = graph_line(plan).bytes
    assert size >= 100 * 10 * 33 * KIB  # the least that an operation was measured to take
    assert graph_line(plan_with(300, 20)).bytes == 6 * size
    without = plan_for(tiny(), profile=profile, hardware=None)
    assert graph_line(without).bytes == 0
    assert without.fit.available_bytes(256) - plan.fit.available_bytes(256) == size


def test_a_gb10_is_also_charged_the_hosts_copy_of_each_graph(tiny):
    flags = {"cuda.graphs": True, "mlx.max_ops_per_buffer": 10}
    discrete, gb10 = (
        graph_line(plan_for(tiny(), flags, profile=profile, hardware=None)).bytes
        for profile in ("cuda", "gb10-122g")
    )
    assert gb10 > discrete


@pytest.mark.parametrize("profile", ["cuda", "gb10", "gb10-122g"])
def test_graphs_are_off_unless_asked_for(profile):
    assert plan_for(profile=profile, hardware=None).engine_environ["MLX_USE_CUDA_GRAPHS"] == "0"
    asked = {"cuda.graphs": True, "memory.budget_gib": 8}
    environ = plan_for(overrides=asked, profile=profile, hardware=None).engine_environ
    assert (environ["MLX_USE_CUDA_GRAPHS"], environ["MLX_CUDA_GRAPH_CACHE_SIZE"]) == ("1", "2000")


def test_tuning_does_not_turn_graphs_on_for_a_gb10():
    workload = Workload("uniform", 2, 32, 8)
    assert "cuda.graphs" not in axes(plan_for(profile="gb10", hardware=None), workload)


@pytest.mark.parametrize(("text", "on"), [("1", True), ("2", True), ("0", False), ("true", False)])
def test_the_graph_variable_means_what_it_means_to_mlx(text, on):
    plan = plan_for(profile="gb10-122g", hardware=None, environ={"MLX_USE_CUDA_GRAPHS": text})
    assert (plan.settings.cuda.graphs, plan.merged["cuda.graphs"].layer) == (on, "env")
    assert plan.engine_environ["MLX_USE_CUDA_GRAPHS"] == str(int(on))


@pytest.mark.parametrize("key", ["cuda.graph_cache_size", "mlx.max_mb_per_buffer"])
def test_a_setting_that_needs_graphs_is_pointed_out(key):
    (warning,) = plan_for(overrides={key: 50}, profile="cuda", hardware=None).warnings
    assert "has no effect while cuda.graphs is off. Add --cuda-graphs." in warning
    flags = {key: 50, "cuda.graphs": True}
    assert not plan_for(overrides=flags, profile="cuda", hardware=None).warnings


def test_the_plans_own_variables_draw_no_warning():
    exported = plan_for(profile="cuda", hardware=None).engine_environ
    assert not plan_for(profile="cuda", hardware=None, environ=exported).warnings


@pytest.mark.parametrize(
    ("pools", "device_mib", "host_mib"), [(False, 628, 1365), (True, 556, 1067)]
)
def test_the_overhead_covers_what_an_h200_measured_with_a_small_margin(
    tiny, tmp_path, pools, device_mib, host_mib
):
    model = write_embedder(tmp_path) if pools else tiny()
    for profile, measured_mib in (("cuda", device_mib), ("gb10-122g", device_mib + host_mib)):
        plan = plan_for(model, profile=profile, hardware=None)
        engine_bytes = replace(plan.fit, with_server=False).overhead_bytes
        margin_bytes = engine_bytes - measured_mib * MIB - plan.hardware.backend.slack_bytes
        assert 32 * MIB <= margin_bytes <= 192 * MIB


def test_the_ceiling_leaves_room_for_the_pools_slack(tiny):
    plan = plan_for(tiny(), {"memory.budget_gib": 12}, profile="cuda", hardware=None)
    config = EngineConfig.from_plan(plan)
    status = MemoryMonitor.of(config, lambda: Reading(11 * GIB, 10 * GIB)).check(9 * GIB, 4 * GIB)
    assert status.ceiling_bytes == (12 - 2 - 4) * GIB - 256 * MIB

    unmeasured = MemoryMonitor.of(config, lambda: Reading(None, None)).check(
        9 * GIB, plan.fit.weights_bytes
    )
    assert unmeasured.ceiling_bytes >= plan.fit.available_bytes(plan.fit.context_limit)
