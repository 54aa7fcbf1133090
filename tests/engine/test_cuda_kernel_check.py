"""The start-up kernel check, with faults injected into the fast paths."""

import re
from pathlib import Path

import mlx.core as mx
import pytest

from launcher.engine.backends.cuda import (
    context,
    few_rows,
    matmul,
    paged_attention,
    recurrent,
    warpgroup_attention,
)
from launcher.engine.backends.cuda import device as cuda_device
from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.backends.kernel_check import error_report, long_passes, row_counts
from launcher.engine.core import startup
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.hardware.gauge import Reading
from launcher.reports.explain import explain, with_readings
from tests.support.cuda import device, use_device  # noqa: F401
from tests.support.plans import plan_for, run, start, with_kernels

pytestmark = pytest.mark.cuda


LINEAR = "fast.linear_kernels"
PAGED = "fast.paged_attention"
SLOW_CHECKS = {module: module.check for module in (row_counts, long_passes)}
WIDE = {"hidden_size": 256}  # enough for the kernels of one row and of a few
EXPANDABLE = {"v_head_dim": 32}  # MLA's expanded heads then have a kernel


@pytest.fixture
def every_size(monkeypatch):
    """Put back the parts of the check that the emulator leaves out."""
    for module, check in SLOW_CHECKS.items():
        monkeypatch.setattr(module, "check", check)


def plans(tiny, family, overrides=None, **changes):
    """Return a plan without the CUDA kernels, and the same plan with them."""
    sizes = {"hidden_size": 128, "head_dim": 64, "vocab_size": 64}
    model = tiny(family, dtype="bfloat16", bits=4, **(sizes | changes))
    plain = plan_for(model, overrides)
    return plain, with_kernels(plain, compiled_decode=False)


def logprobs(engine):
    request = Request(0, range(1, 9), 3, SamplingParams(logit_bias={9: 8}, logprobs=0))
    return [output.token.logprob for output in run(engine, [request])[0]]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("moe", {"kv.bits": 2}),
        ("capped", {}),
        ("sinks", {}),
        ("sliding", {"kv.max_size": 16}),
        ("hybrid", {}),
        ("mamba2", {}),
        ("mla", {}),
    ],
)
def test_sound_kernels_pass_by_a_wide_margin(tiny, monkeypatch, every_size, family, overrides):
    monkeypatch.setattr(error_report, "TOLERANCE", error_report.TOLERANCE / 3)
    _, engine_info = start(
        plans(tiny, family, overrides, **(EXPANDABLE if family == "mla" else {}))[1]
    )
    assert engine_info.warnings == ()
    assert engine_info.settings[LINEAR]


def reversed_rows(call):
    return lambda *args: call(*args)[::-1]


def not_a_number(call):
    return lambda *args: call(*args) * float("nan")


def shifted_outputs(call):
    return lambda *args: [mx.roll(output, 1, axis=-1) for output in call(*args)]


def ignored(_):
    return lambda *_: None


def no_compiler(_):
    def call(*_):
        raise RuntimeError("A kernel did not compile")

    return call


@pytest.mark.parametrize(
    ("family", "owner", "name", "fault", "key", "cause"),
    [
        ("dense", matmul.Matmul, "__call__", shifted_outputs, LINEAR, "_proj differs"),
        ("dense", matmul.Matmul, "__call__", no_compiler, LINEAR, "did not compile"),
        ("dense", paged_attention.PagedView, "attend", reversed_rows, PAGED, "attention differs"),
        ("hybrid", recurrent.SlotsView, "scan", reversed_rows, PAGED, "scan differs"),
        ("hybrid", recurrent.SlotsView, "convolve", reversed_rows, PAGED, "convolution differs"),
        ("hybrid", recurrent.RecurrentStore, "commit", ignored, PAGED, "convolution differs"),
        ("hybrid", recurrent, "_apply_kernel", no_compiler, PAGED, "roll-back of recurrent state"),
    ],
)
def test_only_the_faulty_path_is_turned_off_and_the_output_is_right(
    tiny, monkeypatch, caplog, family, owner, name, fault, key, cause
):
    plain, fast = plans(tiny, family)
    expected = logprobs(start(plain)[0])
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    engine, engine_info = start(fast)
    shown = with_readings(explain(fast), engine_info.settings, {}, {}, engine_info.warnings)
    assert [setting for setting in (LINEAR, PAGED) if not shown["settings"][setting]["value"]] == [
        key
    ]
    assert shown["warnings"][-1].startswith(f"{key} is turned off")
    assert cause in shown["warnings"][-1] and cause in caplog.text
    assert logprobs(engine) == pytest.approx(expected, abs=0.05)


def run_check(plan):
    folders = [Path(plan.settings.model.name)]
    startup.load_runners(EngineConfig.from_plan(plan), folders, lambda: Reading(None, None))


@pytest.mark.parametrize(
    ("family", "changes", "source", "key", "cause"),
    [
        ("dense", WIDE, "matvec<", LINEAR, "with 1 row differs"),
        ("dense", WIDE, "few_rows<", LINEAR, "differs"),
        ("dense", {}, r"Tiling<\d, 4,", LINEAR, "with 100 rows differs"),
        ("dense", {}, r"gate_piece", LINEAR, "mlp with 385 rows differs"),
        ("dense", {}, r"expand<.*return i;", LINEAR, "with 385 rows differs"),
        ("moe", {}, r"Tiling<2, 8,", LINEAR, "mlp with 385 rows differs"),
        ("dense", {}, r"attend<.*, 4, 3, 0>", PAGED, "attention differs"),
        ("hybrid", {}, "convolve_heads<", PAGED, "fused convolution differs"),
        ("hybrid", {}, "normalize_heads<", PAGED, "fused norm differs"),
        ("hybrid", {}, r"scan<.*, 1, 1>", PAGED, "scan differs"),  # a lone sequence's
        ("hybrid", {}, r"scan<.*, 4, 1>", PAGED, "scan differs"),  # a large batch's
        ("mla", EXPANDABLE, "gather_latents<", PAGED, "expanded latent attention differs"),
    ],
)
def test_kernels_that_short_passes_do_not_reach(
    tiny, monkeypatch, every_size, family, changes, source, key, cause
):
    """Double the result of each kernel whose source matches."""
    launch = Kernel.__call__

    def faulty(kernel, *args):
        outputs = launch(kernel, *args)
        is_faulty = re.search(source, kernel.definition, re.DOTALL)
        return [2 * outputs[0], *outputs[1:]] if is_faulty else outputs

    monkeypatch.setattr(Kernel, "__call__", faulty)
    if key == PAGED:  # this part runs first, and takes the emulator a while
        monkeypatch.setattr(row_counts, "check", lambda *_: None)
    monkeypatch.setattr(few_rows, "_MIN_WEIGHTS", {1: 0, 2: 0})
    use_device(monkeypatch, multiprocessors=48, shared_kib=100)  # a GB10
    with pytest.raises(error_report.FastPathFailed) as failure:
        run_check(plans(tiny, family, **changes)[1])
    assert failure.value.key == key and cause in failure.value.cause


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("dense", {"intermediate_size": 14336, "num_key_value_heads": 8}),
        ("moe", {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 256}),
        (
            "hybrid",
            {
                "head_dim": 256,
                "linear_num_value_heads": 48,
                "linear_num_key_heads": 16,
                "linear_key_head_dim": 128,
                "linear_value_head_dim": 128,
            },
        ),
        (
            "mla",
            {
                "num_key_value_heads": 32,
                "kv_lora_rank": 512,
                "qk_rope_head_dim": 64,
                "qk_nope_head_dim": 128,
                "v_head_dim": 128,
            },
        ),
    ],
)
def test_sound_kernels_pass_at_real_sizes(tiny, monkeypatch, family, changes):
    if not context.is_active():
        pytest.skip("the emulator is too slow")
    monkeypatch.setattr(error_report, "TOLERANCE", error_report.TOLERANCE / 3)
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 32768}
    run_check(plans(tiny, family, **(sizes | changes))[1])


def test_warpgroup_attention_is_reached_without_grouped_queries(tiny, monkeypatch, every_size):
    if not cuda_device.current().has_warpgroups:
        pytest.skip("needs a Hopper GPU, or the emulator")
    monkeypatch.setattr(warpgroup_attention, "attend", reversed_rows(warpgroup_attention.attend))
    with pytest.raises(error_report.FastPathFailed, match="attention differs"):
        run_check(plans(tiny, "dense", num_key_value_heads=4)[1])


def test_sizes_that_the_budget_does_not_hold_are_left_out(tiny, monkeypatch, every_size):
    plan = plans(tiny, "dense")[1]
    estimate = EngineConfig.from_plan(plan).estimate
    available_bytes = estimate.costs.request_bytes(200, 200)
    monkeypatch.setattr(type(estimate), "available_bytes", lambda *_: available_bytes)
    checked = set()
    monkeypatch.setattr(row_counts, "_check_rows", lambda _, num_rows: checked.add(num_rows))
    monkeypatch.setattr(long_passes, "check", lambda *_: pytest.fail("there is no room"))
    run_check(plan)
    assert max(checked) == 100


def test_a_model_is_freed_before_it_is_loaded_again(tiny, monkeypatch):
    plan = plans(tiny, "dense")[1]
    active_bytes = []
    load = startup.load_weights
    monkeypatch.setattr(
        paged_attention.PagedView, "attend", not_a_number(paged_attention.PagedView.attend)
    )
    monkeypatch.setattr(
        startup,
        "load_weights",
        lambda *args: (active_bytes.append(mx.get_active_memory()), load(*args))[1],
    )
    engine, _ = start(plan)
    assert active_bytes[1] - active_bytes[0] < plan.fit.weights_bytes / 2
    assert (
        engine.scheduler.capacity.costs.score_bytes
    )  # portable attention needs these; the plan had none
