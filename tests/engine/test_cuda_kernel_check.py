"""The start-up kernel check, with faults injected into the fast paths."""

import mlx.core as mx
import pytest

from launcher.engine.backends.cuda import matmul, paged_attention, recurrent
from launcher.engine.backends.kernel_check import error_report
from launcher.engine.core import startup
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.reports.explain import explain, with_readings
from tests.support.cuda import device  # noqa: F401
from tests.support.plans import plan_for, run, start, with_kernels

pytestmark = pytest.mark.cuda


LINEAR = "fast.linear_kernels"
PAGED = "fast.paged_attention"


def plans(tiny, family, overrides=None):
    """Return a plan without the CUDA kernels, and the same plan with them."""
    model = tiny(family, dtype="bfloat16", bits=4, hidden_size=128, head_dim=64, vocab_size=64)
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
def test_sound_kernels_pass_by_a_wide_margin(tiny, monkeypatch, family, overrides):
    monkeypatch.setattr(error_report, "TOLERANCE", error_report.TOLERANCE / 3)
    _, engine_info = start(plans(tiny, family, overrides)[1])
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
        ("hybrid", recurrent._SlotsView, "scan", reversed_rows, PAGED, "scan differs"),
        ("hybrid", recurrent._SlotsView, "convolve", reversed_rows, PAGED, "convolution differs"),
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
