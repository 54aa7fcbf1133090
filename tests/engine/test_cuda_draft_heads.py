"""Draft heads on the CUDA kernels and in replayed graphs, against the same on MLX's operations."""

from contextlib import contextmanager

import mlx.core as mx
import pytest

from launcher.engine.backends.cuda import paged_attention
from launcher.engine.backends.cuda.graph import driver
from launcher.engine.backends.pattern_match import compile_disabled
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.sample.batch_sampler import BatchSampler
from tests.engine.test_draft_heads import draft_logits, prompt
from tests.support import heads
from tests.support.cuda import device  # noqa: F401
from tests.support.plans import plan_for, run, start, with_kernels

pytestmark = pytest.mark.cuda

SETTINGS = {
    "model.dtype": "bfloat16",
    "model.draft_tokens": 2,
    "model.lookup_tokens": 0,
    "batch.parallel": 2,
    "batch.prefill_step": 16,
}


@contextmanager
def on_cpu():
    """Run the reference on the CPU. MLX's CUDA has no matmul for a tiny quantized MLA."""
    with mx.stream(mx.cpu), compile_disabled():
        yield


def soften_attention(folder):
    """Gemma does not scale its scores, so on random weights it would magnify every rounding."""
    tensors = heads.read_tensors(folder)
    tensors |= {name: array / 8 for name, array in tensors.items() if "q_norm" in name}
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)


@pytest.mark.parametrize(
    "case",
    [
        "qwen",
        *(
            pytest.param(case, marks=pytest.mark.slow)
            for case in ("gemma-small", "glm", "dflash-sliding")
        ),
    ],
)
def test_drafting_and_verification_are_replayed(tmp_path, monkeypatch, case):
    bits = 4 if case == "glm" else None  # the CPU runs 16-bit experts only if they are quantized
    model = heads.write_target(tmp_path / "model", case, "bfloat16", bits)
    head = heads.write_head(tmp_path / "head", case, bits)
    if case.startswith("gemma"):
        soften_attention(model)
        soften_attention(head)
    plan = plan_for(model, {**SETTINGS, "model.draft": str(head)})
    with on_cpu():
        stock, _ = start(plan)
    engine, engine_info = start(with_kernels(plan))
    assert not engine_info.warnings
    stock.overlap = engine.overlap  # or the two would draft at different positions
    stock.clock = engine.clock = lambda: 0.0

    def after_prefill(seqs, sample):
        """Forbid any later pass of the model or the head outside a graph, but for the head's KV."""
        monkeypatch.setattr(proposer.target, "_run", lambda *_: pytest.fail("not replayed"))
        monkeypatch.setattr(proposer.runner, "_predict", lambda *_: pytest.fail("not replayed"))
        monkeypatch.setattr(proposer.runner, "_run_joined", lambda *_: pytest.fail("not replayed"))
        return propose(seqs, sample)

    proposer = engine.executor.proposer
    propose = proposer.propose
    proposer.propose = after_prefill
    monkeypatch.setattr(driver.Graph, "__init__", lambda *_: pytest.fail("a graph was built late"))
    # No rounding can change a token: the first draft token is accepted, and the second rejected.
    forced = SamplingParams(logit_bias={5: 100})
    monkeypatch.setattr(
        BatchSampler,
        "sample_drafts",
        lambda _, logits, rows, *__, **___: mx.array([5 + row.depth for row in rows], mx.uint32),
    )
    monkeypatch.setattr(
        BatchSampler,
        "chain_sampler",
        lambda *_, **__: lambda logits, drafts: mx.full(len(logits), 5 + len(drafts), mx.uint32),
    )
    requests = [Request(n, prompt(20 - 15 * n, n), 7 + 3 * n, forced) for n in range(2)]
    actual = draft_logits(engine, requests)[0]
    with on_cpu():
        expected = draft_logits(stock, requests)[0]
    actual, expected = (mx.clip(logits, -9, 9).astype(mx.float32) for logits in (actual, expected))
    distances = mx.linalg.norm(expected[:, None] - actual, axis=-1).min(axis=-1)
    # Rounding gives up to 0.025, and the rows of two positions may differ by only 0.05.
    assert mx.all(distances < 0.04 * mx.linalg.norm(expected, axis=-1))
    counts = engine.executor.counts
    assert 2 <= counts["drafts"] == counts["accepted_tokens"] < counts["draft_tokens"]


@pytest.mark.slow
def test_a_kernel_that_fails_only_for_the_head_is_turned_off(tmp_path, monkeypatch):
    model = heads.write_target(tmp_path / "model", "dflash-sliding", "bfloat16")
    head = heads.write_head(tmp_path / "head", "dflash-sliding")
    attend_kernel = paged_attention._attend_kernel

    def only_for_few_heads(layer, gqa_ratio, *options):
        if gqa_ratio > 2:  # a block's queries run as further heads
            raise RuntimeError("A kernel did not compile")
        return attend_kernel(layer, gqa_ratio, *options)

    monkeypatch.setattr(paged_attention, "_attend_kernel", only_for_few_heads)
    plan = plan_for(model, {**SETTINGS, "model.draft": str(head)})
    engine, engine_info = start(with_kernels(plan))
    (warning,) = engine_info.warnings
    assert warning.startswith("fast.paged_attention is turned off: at start-up, the draft head")
    assert len(run(engine, [Request(0, prompt(9), 6)])[0]) == 6
