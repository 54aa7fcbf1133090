"""A Mac's memory, on scripted readings."""

import os
from dataclasses import replace

import mlx.core as mx
import pytest

from launcher.doctor.checks import diagnose, large_processes
from launcher.engine.protocol.request import Request
from launcher.errors import DoesNotFit
from launcher.hardware.detect import detect
from launcher.hardware.gauge import make_gauge
from launcher.memory.padding import PADDING_SHARE
from launcher.settings.profiles import shipped_profiles
from launcher.settings.sizes import GIB
from tests.support import machines
from tests.support.models import write_config
from tests.support.plans import engine_for, plan_for, run, start

CROWDED = {"free": 0.01, "files": 0.03, "anonymous": 0.7, "purgeable": 0.01}


def mac(root, sysctls):
    return machines.mac(root, "Apple M1 Pro", 16, 12713115648, sysctls)


def plan_on(root, **readings):
    """Plan a model of 6.3 GiB on a 16 GB Mac with these memory readings."""
    write_config(root / "model", hidden_size=8192, vocab_size=200_000)
    hardware = detect(mac(root, machines.mac_sysctls(16, **readings)))
    return plan_for(root / "model", profile="m-series-16g", hardware=hardware)


@pytest.mark.parametrize(("level", "share"), [(1, 0.81), (2, 0.39), (4, 0)])
def test_what_is_available_follows_the_kernels_pressure_level(tmp_path, level, share):
    hardware = detect(mac(tmp_path, machines.mac_sysctls(16, level)))
    assert hardware.available_bytes / (16 * GIB) == pytest.approx(share, abs=1e-4)


def test_a_count_of_bytes_warns_and_only_pressure_refuses(tmp_path):
    def warns(plan):
        plan.check_runs()
        return any("will compress or swap" in warning for warning in plan.warnings)

    assert not warns(plan_on(tmp_path, files=0.6, anonymous=0.2))
    assert not warns(plan_on(tmp_path, level=2, files=0.6, anonymous=0.2))
    assert warns(plan_on(tmp_path, **CROWDED))
    with pytest.raises(DoesNotFit, match="while memory pressure is at 'warning'"):
        plan_on(tmp_path, level=2, **CROWDED).check_runs()


def test_memory_that_another_server_has_wired_cannot_be_had(tmp_path):
    with pytest.raises(DoesNotFit, match="right now"):
        plan_on(tmp_path, files=0.1, anonymous=0.1).check_runs()


def test_requests_wait_only_while_there_is_pressure(tiny, tmp_path):
    sysctls = machines.mac_sysctls(16, **CROWDED)
    host = mac(tmp_path, sysctls)
    gauge = make_gauge(detect(host), host)
    engine, _ = start(plan_for(tiny()), lambda: gauge([]))
    assert len(run(engine, [Request(0, [1, 2], 3)])[0]) == 3
    clock = iter(range(10**9, 2 * 10**9))
    engine.clock = lambda: next(clock)
    sysctls["kern.memorystatus_vm_pressure_level"] = 4
    engine.add(Request(1, [3, 4], 1))
    assert engine.step() == [] and engine.stats().held == {1} and not engine.stats().accepting
    sysctls["kern.memorystatus_vm_pressure_level"] = 1
    assert [output.finish for _ in range(3) for output in engine.step()] == ["length"]


def test_the_device_is_idle_whenever_the_cache_is_cleared(tiny, monkeypatch):
    calls = []
    for name in ("eval", "async_eval", "synchronize", "clear_cache"):
        call = getattr(mx, name)
        monkeypatch.setattr(mx, name, lambda *a, n=name, f=call: (calls.append(n), f(*a))[1])
    engine = engine_for(tiny(), {"allocator.clear_interval": 2})
    engine.overlap = True
    run(engine, [Request(0, [1, 2], 8)])
    assert engine.stats().clears["interval"] >= 3
    assert {calls[i - 1] for i, name in enumerate(calls) if name == "clear_cache"} == {
        "synchronize"
    }


def test_doctor_counts_gpu_memory_and_names_the_pressure(tmp_path):
    host = mac(tmp_path, machines.mac_sysctls(16, level=2))
    host = replace(host, footprint=lambda pid: 9 * GIB * (pid == os.getppid()))
    hardware = detect(host)
    checks = diagnose(host, hardware, {}, large_processes(host, hardware))
    messages = "\n".join(check.message for check in checks)
    assert f"(pid {os.getppid()}) holds 9.00 GiB" in messages
    assert "the level 'warning'" in messages


@pytest.fixture(scope="module")
def eight_billion(tmp_path_factory):
    """Llama-3.1-8B's shape, in 4 bits."""
    config = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config |= {"vocab_size": 128256, "quantization": {"bits": 4, "group_size": 64}}
    write_config(folder := tmp_path_factory.mktemp("model"), **config)
    return folder


def seqs_in_the_budget(plan):
    """Return how many sequences of 4,096 tokens fit, with their padding."""
    estimate = plan.fit
    return int(
        estimate.available_bytes(4096)
        / ((1 + PADDING_SHARE) * estimate.model_spec.cache_bytes(4096, 1))
    )


@pytest.mark.parametrize("name", [name for name in shipped_profiles() if "m-series" in name])
def test_a_mac_batches_as_many_sequences_as_its_budget_holds(eight_billion, name):
    plan = plan_for(eight_billion, profile=name, hardware=None)
    num_seqs = seqs_in_the_budget(plan) + 1  # it is a cap, so one sequence short does not cost 16
    assert plan.settings.batch.parallel == min(max(num_seqs // 16 * 16, 32), 64)


@pytest.mark.parametrize(("size", "fused"), [(72, True), (96, True), (112, False), (256, False)])
def test_the_head_sizes_for_which_metal_prefills_with_fused_attention(tmp_path, size, fused):
    write_config(tmp_path, head_dim=size)
    costs = plan_for(tmp_path, profile="m-series", hardware=None).fit.costs
    assert (costs.score_bytes == 4) == fused  # the mask alone
