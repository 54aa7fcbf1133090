"""Sample tokens for a batch in which every sequence has its own sampling parameters.

The parameters enter the graph as arrays, not as constants, so no value makes MLX compile a new
kernel. A token's random number depends only on the seed and the token's position, so a seeded
completion is the same in any batch, after preemption and under speculative decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import mlx.core as mx
import numpy as np

from launcher.engine.model.backend import Download, Upload
from launcher.engine.protocol.request import SamplingParams, Token

MIN_TEMPERATURE = 1e-5  # a lower one means greedy decoding, since dividing by it would overflow
_NO_TOKEN = 2**32 - 1  # marks a row whose logits were NaN or infinite


def gather_rows(values: mx.array, rows: mx.array) -> mx.array:
    """Return `values[rows]` in float32, which holds any token id exactly.

    On CUDA, a gather takes seconds to compile for each pair of value and index dtypes, so all
    sampling uses this one pair. Indexing by one integer is a gather too: take a slice instead.
    """
    return values.astype(mx.float32)[rows.astype(mx.uint32)]


def take_along_rows(values: mx.array, columns: mx.array) -> mx.array:
    """Return `mx.take_along_axis(values, columns, axis=1)`, using the kernel of `gather_rows`."""
    row_starts = mx.arange(0, values.size, values.shape[1], dtype=mx.uint32)
    return gather_rows(values.flatten(), row_starts[:, None] + columns.astype(mx.uint32))


def rank_alternatives(
    token_ids: Sequence[int], logprobs: Sequence[float]
) -> tuple[tuple[int, float], ...]:
    """Return (token id, log-probability) pairs, the most likely first."""
    return tuple(sorted(zip(token_ids, logprobs, strict=True), key=lambda pair: -pair[1]))


class Sampler:
    """One sequence's sampling parameters, and the token counts that its penalties need."""

    def __init__(
        self, params: SamplingParams, tokens: Sequence[int], prompt_length: int, vocab_size: int
    ) -> None:
        self.params = params
        self.bias: mx.array | None = None
        self.prompt_counts: mx.array | None = None
        self.output_counts: mx.array | None = None
        if params.logit_bias:
            biases = list(params.logit_bias.values())
            self.bias = _bincount(list(params.logit_bias), vocab_size, biases)
        if params.uses_history:
            self.prompt_counts = _bincount(tokens[:prompt_length], vocab_size)
            self.output_counts = _bincount(tokens[prompt_length:], vocab_size)

    def process_logits(self, logits: mx.array) -> mx.array:
        """Apply the logit bias and the penalties to one row of logits."""
        params = self.params
        if self.bias is not None:
            logits = logits + self.bias
        if self.output_counts is not None:
            penalty = params.repetition_penalty
            penalized = mx.where(logits < 0, logits * penalty, logits / penalty)
            logits = mx.where(self.prompt_counts + self.output_counts > 0, penalized, logits)
            logits = logits - params.frequency_penalty * self.output_counts
            logits = logits - params.presence_penalty * (self.output_counts > 0)
        return logits

    def count_token(self, token: mx.array) -> mx.array:
        """Add a sampled token to the output counts, and return the new counts, unevaluated."""
        assert self.output_counts is not None
        one_hot = mx.arange(len(self.output_counts), dtype=token.dtype) == token
        self.output_counts = self.output_counts + one_hot
        return self.output_counts


@dataclass(frozen=True)
class SamplerOutput:
    """Sampled tokens, as arrays that the device may still be computing."""

    tokens: mx.array  # the next step's input
    host_tokens: mx.array  # a copy for the host to read: on CUDA, reading an array moves its buffer
    logprobs: dict[int, tuple[mx.array, ...]]  # by row, as `_gather_logprobs` returns them
    output_counts: list[mx.array]  # the penalties' new counts, to be evaluated with the tokens

    @property
    def arrays(self) -> list[object]:
        return [self.tokens, self.host_tokens, self.logprobs, self.output_counts]

    def read(self, download: Download | None = None) -> list[Token | None]:
        """Wait for the device, and return each row's token, or None if its logits were NaN."""
        if download:
            token_ids = download(self.host_tokens).view(np.uint32).tolist()
        else:
            token_ids = self.host_tokens.tolist()
        tokens = [None if token_id == _NO_TOKEN else Token(token_id) for token_id in token_ids]
        for row, (logprob, top_ids, top_logprobs) in self.logprobs.items():
            alternatives = rank_alternatives(top_ids.tolist(), top_logprobs.tolist())
            if tokens[row]:
                tokens[row] = Token(token_ids[row], logprob.item(), alternatives)
        return tokens


def sample(
    logits: mx.array,
    samplers: Sequence[Sampler],
    positions: Sequence[int],
    upload: Upload = mx.array,
) -> SamplerOutput:
    """Build the graph that samples one token from each row of `logits`. Nothing is evaluated.

    `positions` holds the index that each new token will have in its sequence.
    """
    row_params = [sampler.params for sampler in samplers]
    if any(params.logit_bias or params.uses_history for params in row_params):
        wide = logits.astype(mx.float32)
        logits = mx.stack(
            [sampler.process_logits(wide[row, :]) for row, sampler in enumerate(samplers)]
        )
    tokens = _choose_tokens(logits, row_params, positions, upload)
    logprobs = {
        row: _gather_logprobs(logits[row, :], tokens[row : row + 1], params.logprobs)
        for row, params in enumerate(row_params)
        if params.logprobs is not None
    }
    output_counts = [
        sampler.count_token(tokens[row : row + 1])
        for row, sampler in enumerate(samplers)
        if sampler.output_counts is not None
    ]
    # The maximum propagates a NaN. Biases and masks leave at least one logit finite.
    is_finite = abs(logits.max(axis=-1)) < mx.inf
    return SamplerOutput(tokens, mx.where(is_finite, tokens, _NO_TOKEN), logprobs, output_counts)


def _choose_tokens(
    logits: mx.array, row_params: Sequence[SamplingParams], positions: Sequence[int], upload: Upload
) -> mx.array:
    """Take the argmax of the greedy rows, and sample the other rows at random."""
    num_rows = len(row_params)
    random_rows = [
        row for row, params in enumerate(row_params) if params.temperature >= MIN_TEMPERATURE
    ]
    if len(random_rows) == num_rows:
        return _random_sample(logits, row_params, positions, upload)
    greedy_tokens = mx.argmax(logits, axis=-1)
    if not random_rows:
        return greedy_tokens
    random_tokens = _random_sample(
        gather_rows(logits, upload(np.array(random_rows, np.uint32))),
        [row_params[row] for row in random_rows],
        [positions[row] for row in random_rows],
        upload,
    )
    # Merge the two with a gather, since a scatter would be one more kernel to compile.
    candidates = mx.concatenate([greedy_tokens, random_tokens])
    indices = np.arange(num_rows, dtype=np.uint32)
    indices[random_rows] = num_rows + np.arange(len(random_rows))
    return gather_rows(candidates, upload(indices)).astype(mx.uint32)


def _random_sample(
    logits: mx.array, row_params: Sequence[SamplingParams], positions: Sequence[int], upload: Upload
) -> mx.array:
    """Sample each row by inverting its cumulative distribution, after top-k, top-p and min-p."""
    vocab_size = logits.shape[-1]
    row_values = [
        (
            params.temperature,
            min(params.top_k or vocab_size, vocab_size),
            params.top_p,
            params.min_p,
            Random(f"{params.seed}:{position}").random(),
        )
        for params, position in zip(row_params, positions, strict=True)
    ]
    table = upload(np.array(row_values, np.float32))
    temperature, top_k, top_p, min_p, uniform = mx.split(table, 5, axis=1)
    probs = mx.softmax(logits.astype(mx.float32) / temperature, axis=-1)

    # All three filters come down to the lowest probability that a token may have.
    min_prob = min_p * probs.max(axis=-1, keepdims=True)
    if any(params.top_k or params.top_p < 1 for params in row_params):
        sorted_probs = -mx.sort(-probs, axis=-1)
        sorted_mass = mx.cumsum(sorted_probs, axis=-1)
        last_in_top_k = top_k.astype(mx.int32) - 1
        nucleus_mass = top_p * take_along_rows(sorted_mass, last_in_top_k)
        last_in_nucleus = (sorted_mass < nucleus_mass).sum(-1, keepdims=True)
        last_kept = mx.where(top_p < 1, mx.minimum(last_in_top_k, last_in_nucleus), last_in_top_k)
        min_prob = mx.maximum(min_prob, take_along_rows(sorted_probs, last_kept))

    kept = (probs >= min_prob) & (probs > 0)
    mass = mx.cumsum(probs * kept, axis=-1) * kept
    return mx.argmax(kept & (mass >= uniform * mass.max(axis=-1, keepdims=True)), axis=-1)


def _gather_logprobs(
    logits: mx.array, token: mx.array, num_alternatives: int
) -> tuple[mx.array, ...]:
    """Return the token's log-probability, and the top tokens' ids and log-probabilities."""
    logits = logits.astype(mx.float32)
    logprobs = logits - mx.logsumexp(logits)
    k = min(num_alternatives, len(logits))
    top_ids = mx.argpartition(-logprobs, k - 1)[:k] if k else mx.zeros(0, mx.uint32)
    return gather_rows(logprobs, token), mx.contiguous(top_ids), gather_rows(logprobs, top_ids)


def _bincount(
    tokens: Sequence[int], vocab_size: int, weights: Sequence[float] | None = None
) -> mx.array:
    """Return each token id's count, or the sum of its weights, as a vector over the vocabulary."""
    totals = np.bincount(np.array(tokens, np.int64), weights, vocab_size)
    return mx.array(totals[:vocab_size].astype(np.float32))
