"""The engine on the CPU kernels: its answers, its plan, and what happens when a kernel fails."""

from dataclasses import replace

import mlx.core as mx
import pytest

from launcher.engine.backends.cpu import attention, kernel, matmul
from launcher.engine.model.patching import patched
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.verification.models import VOCABULARY
from launcher.engine.verification.parity import measure_parity
from launcher.hardware import kernel_build
from launcher.reports.explain import explain
from launcher.settings.sizes import MIB
from tests.support.cluster import engines, write_cluster
from tests.support.models import write_joined_experts
from tests.support.plans import MACHINE, plan_for, run, start, tokens_of

WITH_COMPILER = replace(MACHINE, compiler="g++", cpu_cores=2, openblas=None)


def plan_on_kernels(model, overrides=None):
    return plan_for(model, {"model.lookup_tokens": 0, **(overrides or {})}, hardware=WITH_COMPILER)


def engine_on_kernels(model, overrides=None):
    engine, info = start(plan_on_kernels(model, overrides))
    assert not info.warnings and all(store.uses_kernels for store in engine.executor.runner.stores)
    return engine


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    monkeypatch.setenv("CXX", "g++")


def runs_kernels(test):
    return pytest.mark.e2e(pytest.mark.linux(test))


def test_with_kernels_nothing_is_widened_and_no_scores_are_charged(tiny):
    plan = plan_on_kernels(tiny("moe", dtype="bfloat16"))
    fast = plan.settings.fast
    assert (fast.cpu_kernels, fast.cpu_threads, plan.settings.model.dtype) == (True, 2, "bfloat16")
    assert (plan.warnings, plan.model.problem, plan.fit.costs.score_bytes) == ((), None, 0)
    assert {line.name: line.bytes for line in plan.model.ledger}["CPU kernels"] == 6 * MIB


def test_without_a_compiler_the_plan_says_what_to_install(tiny):
    hardware = replace(MACHINE, compiler_problem="Install g++.")
    plan = plan_for(tiny("moe", dtype="bfloat16"), {"fast.cpu_kernels": True}, hardware=hardware)
    assert (plan.settings.fast.cpu_kernels, plan.settings.model.dtype) == (False, "float32")
    assert any(warning.startswith("Install g++.") for warning in plan.warnings)


def test_explain_names_the_layers_without_a_kernel(tiny):
    (path,) = explain(plan_on_kernels(tiny("mamba")))["model"]["slow_paths"]
    assert (path["lacks"], path["layers"]) == ("CPU kernel", 2)


@runs_kernels
@pytest.mark.parametrize(
    "family", ["dense", "biased", "moe", "sliding", "capped", "sinks", "mla", "hybrid", "mamba2"]
)
def test_a_float32_model_gives_mlx_lms_answer(tiny, family):
    folder = tiny(family, vocab_size=VOCABULARY)
    engine = engine_on_kernels(folder)
    assert max(measure_parity(engine, folder).values()) < 1e-4


@runs_kernels
@pytest.mark.parametrize(
    ("family", "bits", "overrides"),
    [("moe", None, {}), ("hybrid", 4, {}), ("mla", 4, {}), ("dense", 8, {"kv.bits": 8})],
)
def test_a_16_bit_model_stays_close(tiny, family, bits, overrides):
    folder = tiny(family, dtype="bfloat16", bits=bits, vocab_size=VOCABULARY)
    engine = engine_on_kernels(folder, overrides)
    errors = measure_parity(engine, folder)
    assert errors["against mlx-lm"] < 0.06 and errors["batched against solo"] < 0.01


@runs_kernels
@pytest.mark.parametrize("family", ["hybrid", "mamba2"])
def test_rejected_draft_tokens_leave_no_trace(tiny, family):
    sampling = SamplingParams(logit_bias=dict.fromkeys([5, 6, 7], 30), logprobs=0, temperature=1)
    requests = [
        Request(number, [5, 6, 7, 5, 7, 6] * (2 + number), 40, replace(sampling, seed=number))
        for number in range(3)
    ]
    answers = []
    for lookup_tokens in (0, 4):
        engine = engine_on_kernels(tiny(family), {"model.lookup_tokens": lookup_tokens})
        engine.clock = lambda: 0.0
        outputs = [output for outputs in run(engine, requests).values() for output in outputs]
        answers.append([output.token.logprob for output in outputs] + tokens_of(outputs))
    counts = engine.executor.counts
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]
    assert answers[1] == pytest.approx(answers[0], abs=1e-4)


@runs_kernels
def test_the_settings_are_applied_and_the_weights_are_held_once(tiny):
    folder = tiny(dtype="bfloat16", bits=4, hidden_size=256, intermediate_size=1024)
    mx.synchronize()
    before = mx.get_active_memory()
    plan = plan_on_kernels(folder, {"fast.cpu_threads": 3})
    _engine, info = start(plan)
    assert mx.get_active_memory() - before < 1.1 * plan.fit.weights_bytes
    assert (info.settings["fast.cpu_kernels"], info.settings["fast.cpu_threads"]) == (True, 3)
    engine, info = start(plan_on_kernels(folder, {"fast.cpu_kernels": False}))
    assert "matmul kernels" not in engine.executor.runner.optimizations()
    assert info.settings["fast.cpu_kernels"] is False


@runs_kernels
@pytest.mark.parametrize("family", ["moe", "hybrid", "joined experts"])
def test_a_decode_step_is_replayed_within_its_charge(tiny, tmp_path, family):
    if family == "joined experts":
        engine = engine_on_kernels(write_joined_experts(tmp_path))
    else:
        engine = engine_on_kernels(tiny(family, dtype="bfloat16", bits=4, num_hidden_layers=12))
    for number in range(4):
        engine.add(Request(number, [1, 2, 3 + number], 20, SamplingParams(temperature=1)))
    for _ in range(4):
        engine.step()
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    with patched([engine.executor.runner.model], lambda *_, **__: pytest.fail("the model ran")):
        assert len(engine.step()) == 4
    costs = engine.scheduler.capacity.costs
    assert mx.get_peak_memory() - before <= costs.decode_bytes([(8, False)] * 4)


def break_tapes(monkeypatch):
    call = kernel.Tape.__call__
    monkeypatch.setattr(kernel.Tape, "__call__", lambda *args: [-y for y in call(*args)])


def break_matmul(monkeypatch):
    call = matmul.Matmul.__call__
    monkeypatch.setattr(matmul.Matmul, "__call__", lambda *args: [2 * y for y in call(*args)])


def break_attention(monkeypatch):
    monkeypatch.setattr(attention, "NO_WINDOW", 1)


def break_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr(kernel, "library", kernel_build.build_kernels)


@runs_kernels
@pytest.mark.parametrize("fault", [break_matmul, break_attention, break_tapes, break_compiler])
def test_a_fault_at_start_up_leaves_the_portable_path(tiny, monkeypatch, fault):
    kernel.load(1)
    fault(monkeypatch)
    engine, info = start(plan_on_kernels(tiny()))
    assert info.warnings[0].startswith("fast.cpu_kernels is turned off")
    assert not any(store.uses_kernels for store in engine.executor.runner.stores)
    assert len(run(engine, [Request(0, [1, 2, 3], 4, SamplingParams())])[0]) == 4


@runs_kernels
@pytest.mark.parametrize(("family", "split"), [("hybrid", "pipeline"), ("moe", "tensor")])
def test_a_cluster_on_the_kernels_gives_one_machines_answer(tiny, tmp_path, family, split):
    def with_cpu_kernels(plan):
        resolved = plan.merged.derive("fast.cpu_kernels", True, "a test")
        return replace(plan, merged=resolved.derive("fast.cpu_threads", 1, "a test"))

    folder = tiny(family, num_hidden_layers=4)
    requests = [Request(n, [7, 8, 9 + n] * 5, 12, SamplingParams(logprobs=0)) for n in range(3)]
    expected = run(engine_on_kernels(folder), requests)
    profile = write_cluster(tmp_path, folder, [1, 1], cluster={"split": split})
    with engines(profile, change=with_cpu_kernels) as driver:
        assert driver.engine_info.settings["fast.cpu_kernels"] and not driver.engine_info.warnings
        for number, outputs in driver.run(requests).items():
            assert [output.token.logprob for output in outputs] == pytest.approx(
                [output.token.logprob for output in expected[number]], abs=1e-4
            )
