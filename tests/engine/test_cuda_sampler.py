"""The sampling kernels, against sampling by a sort and against MLX's own operations."""

import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from launcher.engine.backends.cuda import sampler
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.protocol.scheduler_output import SamplingState, ScheduledSeq
from launcher.engine.sample.batch_sampler import BatchSampler, DraftRow
from launcher.engine.sample.sampler import sample
from tests.support.cuda import build, device  # noqa: F401
from tests.support.plans import plan_for, run, start, tokens_of, with_kernels
from tests.support.sampling import Row, assert_sampled_as_by_a_sort, sample_rows, varied_rows

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("vocab_size", "dtype"), [(300, mx.float32), (300, mx.float16), (9001, mx.bfloat16)]
)
def test_each_row_of_a_mixed_batch_equals_sampling_by_a_sort(vocab_size, dtype):
    logits, rows = varied_rows(vocab_size, dtype)
    tokens = sample_rows(logits, rows, vocab_size, sampler.sample).read()
    assert_sampled_as_by_a_sort(tokens, logits, rows)


def test_ties_masked_alternatives_and_bad_rows_are_as_on_mlx_operations():
    logits = mx.zeros((12, 300))
    logits[:, ::7] = -0.0
    logits[:, [4, 280]] = 1
    logits[0, 9] = mx.nan
    logits[1, 299] = mx.inf
    logits[2] = -mx.inf
    options = [{"temperature": 0}, {"top_k": 1}, {"top_k": 3, "top_p": 0.9}, {"top_p": 0.5}]
    rows = [
        Row(
            SamplingParams(**{"temperature": 1, "seed": n, "logprobs": 6, **options[n % 4]}), [1], 1
        )
        for n in range(12)
    ]
    rows[-3:] = [row._replace(allowed=np.isin(np.arange(300), [5, 290])) for row in rows[-3:]]
    tokens = sample_rows(logits, rows, 300, sampler.sample).read()
    expected = sample_rows(logits, rows, 300).read()
    assert tokens[:3] == expected[:3] == [None] * 3
    for token, reference in zip(tokens[3:], expected[3:], strict=True):
        assert token.id == reference.id
        np.testing.assert_allclose(token.alternatives, reference.alternatives, atol=1e-5)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_a_greedy_batch_takes_the_lowest_best_token_and_marks_bad_rows(dtype):
    logits = mx.full((6, 303), -1.0)
    logits[:, 301:] = 9  # padding
    logits[0, [300, 70, 133]] = 2
    logits[1, [40, 200]] = mx.array([-0.0, 0.0])
    logits[2, 300] = 1
    logits[3, 99] = mx.nan
    logits[4, 0] = mx.inf
    logits[5, :301] = -mx.inf
    rows = [Row(SamplingParams(), [1], 1)] * 6
    sampled = sample_rows(logits.astype(dtype), rows, 301, sampler.sample)
    assert [token and token.id for token in sampled.read()] == [70, 40, 300, None, None, None]
    assert sampled.tokens.max().item() < 301  # a failed row's token is the next step's input too


@pytest.mark.parametrize("implementation", [sampler.sample, sample], ids=["kernels", "mlx"])
def test_a_draft_is_the_token_that_the_model_samples_from_sharper_logits(implementation):
    """The drafter's vocabulary is the smaller, and only a penalty keeps token 7 from repeating."""
    logits = mx.random.normal((1, 290), key=mx.random.key(0))
    logits[0, 7] = 9
    padded = mx.pad(logits / 0.8, [(0, 0), (0, 10)], constant_values=-mx.inf)
    drafts = set()
    for seed in range(6):
        params = SamplingParams(1.0, top_k=20, presence_penalty=20, seed=seed)
        state = SamplingState(0, Request(0, [1, 2], sampling=params), [1, 2])
        seq = ScheduledSeq([2], 1, {}, True, state, num_draft_tokens=1)
        batch_sampler = BatchSampler(implementation, 300)
        batch_sampler.prepare([state])
        input_ids = mx.array([2, 7], mx.uint32)
        sampled = batch_sampler.sample(mx.tile(padded, (2, 1)), [(0, seq)], input_ids, [], mx.array)
        draft = batch_sampler.sample_drafts(logits, [DraftRow(seq, 1)], input_ids[1:], mx.array)
        assert sampled.tokens.tolist() == [7, draft.item()]
        drafts.add(draft.item())
    assert len(drafts) > 2 and 7 not in drafts


def plan_with_kernels(tiny, **changes):
    model = tiny(dtype="bfloat16", bits=4, hidden_size=128, head_dim=64, vocab_size=64)
    plan = plan_for(model, {"batch.parallel": 2, "batch.prefill_step": 4})
    return with_kernels(plan, compiled_decode=False, **changes)


def test_an_engine_that_overlaps_steps_gives_the_tokens_of_mlx_operations(tiny):
    card = SamplingParams(1.0, top_p=0.95, top_k=20, presence_penalty=1.5, seed=3, logprobs=5)
    requests = [Request(0, [1, 2, 3], 6, card), Request(1, [4], 3, replace(card, top_k=0))]
    engine, engine_info = start(plan_with_kernels(tiny, fused_sampling=True))
    assert engine_info.settings["fast.fused_sampling"]
    engine.overlap = True
    fused = [tokens_of(outputs) for outputs in run(engine, requests).values()]
    engine.executor._sampler = BatchSampler(sample, 64)
    assert fused == [tokens_of(outputs) for outputs in run(engine, requests).values()]


def test_the_start_up_check_turns_off_kernels_that_ignore_the_mask(tiny, monkeypatch):
    pack = sampler._pack
    monkeypatch.setattr(sampler, "_pack", lambda metadata: pack(replace(metadata, masks=None)))
    _, engine_info = start(plan_with_kernels(tiny))
    assert not engine_info.settings["fast.fused_sampling"]
    assert "sampling differs from the plain result" in engine_info.warnings[0]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_the_kernels_for_a_large_vocabulary(tmp_path):
    kernels = [
        *sampler.argmax_kernels(262_144, mx.bfloat16),
        sampler.process_kernel(262_144, mx.bfloat16),
        sampler.sample_kernel(262_144),
    ]
    build(kernels, tmp_path, "-arch=sm_121", "-Xptxas=-warn-lmem-usage,-Werror")
