"""Check a backend's sampler against the one on MLX's own operations, at the model's vocabulary."""

import mlx.core as mx
import numpy as np

from launcher.engine.backends.kernel_check.error_report import (
    CheckedOp,
    FastPathFailed,
    attribute_failure,
)
from launcher.engine.backends.pattern_match import compile_disabled
from launcher.engine.model.sampling import Sampler
from launcher.engine.protocol.request import Request, SamplingParams, Token
from launcher.engine.protocol.scheduler_output import SamplingState, ScheduledSeq
from launcher.engine.sample.batch_sampler import BatchSampler
from launcher.engine.sample.sampler import sample

# Each is sampled at two positions. The second is after a draft token and, but for plain greedy
# decoding, under a mask.
_CASES = (
    SamplingParams(),
    SamplingParams(temperature=2, top_k=20, top_p=0.9, presence_penalty=1.5, logprobs=3),
    SamplingParams(temperature=1, top_p=0.8, min_p=0.01, repetition_penalty=1.2, logprobs=3),
    SamplingParams(frequency_penalty=1, logit_bias={1: 12}, logprobs=3),
)
_NUM_LIKELY_TOKENS = 32
_LOGPROB_TOLERANCE = 1e-3


def check(
    sampler: Sampler, vocab_size: int, dtype: mx.Dtype, key: str = "fast.fused_sampling"
) -> None:
    """Raise FastPathFailed unless `sampler` gives the reference's tokens and log-probabilities."""
    op = CheckedOp(key, "sampling")
    random = np.random.default_rng(0)
    for params in _CASES:
        # A few tokens hold nearly all the probability, so that rounding cannot change a draw.
        values = random.normal(-20, 1, (2, vocab_size)).astype(np.float32)
        likely = random.integers(0, vocab_size, _NUM_LIKELY_TOKENS)
        values[:, likely] = random.uniform(8, 9, (2, len(likely)))
        values[:, likely[:3]] = 10, 9.5, 9.25
        mask = None if params.is_plain_greedy else random.bytes(4 * (vocab_size // 32 + 1))
        arguments = (values, dtype, params, likely[:3].tolist(), mask)
        with attribute_failure(op):
            actual = _sample(sampler, *arguments)
        # On the CPU, the reference needs no kernel that the GPU would first have to compile.
        with mx.stream(mx.cpu), compile_disabled():
            expected = _sample(sample, *arguments)
        if not all(map(_agree, actual, expected)):
            raise FastPathFailed(op.key, f"{op.name} differs from the plain result")


def _sample(
    sampler: Sampler,
    values: np.ndarray,
    dtype: mx.Dtype,
    params: SamplingParams,
    tokens: list[int],
    mask: bytes | None,
) -> list[Token | None]:
    """Sample a sequence whose `tokens` are a prompt, a completion and a draft of one token each."""
    state = SamplingState(0, Request(0, tokens[:1], sampling=params), tokens[:2])
    scheduled = ScheduledSeq(tokens[1:2], 1, {}, True, state, num_draft_tokens=1)
    batch_sampler = BatchSampler(sampler, values.shape[1])
    batch_sampler.prepare([state])
    logits = mx.array(values).astype(dtype)
    input_ids = mx.array(tokens[1:], mx.uint32)
    return batch_sampler.sample(logits, [(0, scheduled)], input_ids, [None, mask], mx.array).read()


def _agree(actual: Token | None, expected: Token | None) -> bool:
    if not (actual and expected):
        return False
    # A different token id is a difference of at least 1.
    numbers = [
        np.array([(token.id, token.logprob or 0), *token.alternatives])
        for token in (actual, expected)
    ]
    return bool(np.allclose(numbers[0], numbers[1], rtol=0, atol=_LOGPROB_TOLERANCE))
