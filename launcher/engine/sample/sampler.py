"""Choosing tokens for a batch whose rows each have their own options.

Options enter as arrays, not as constants, so no value makes MLX compile a new kernel. A row's
random number depends only on its seed and its position, so a seeded answer is the same in any
batch, after a pause and under speculation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import mlx.core as mx
import numpy as np

from launcher.engine.model.backend import Download, Upload
from launcher.engine.protocol.request import SamplingParams, Token


def gather_rows(values: mx.array, rows: mx.array) -> mx.array:
    """`values[rows]` in float32, which holds any token's id exactly."""
    return values.astype(mx.float32)[rows.astype(mx.uint32)]


def take_along_rows(values: mx.array, columns: mx.array) -> mx.array:
    starts = mx.arange(0, values.size, values.shape[1], dtype=mx.uint32)
    return gather_rows(values.flatten(), starts[:, None] + columns.astype(mx.uint32))


MIN_TEMPERATURE = 1e-5  # below this, dividing by it overflows
_NO_TOKEN = 2**32 - 1


class Sampler:
    """One row's options, and the counts that its penalties need."""

    def __init__(
        self, options: SamplingParams, tokens: Sequence[int], prompt_length: int, vocab: int
    ) -> None:
        self.options = options
        self.bias = self.prompt = self.answer = None
        if options.logit_bias:
            self.bias = _tally(list(options.logit_bias), vocab, list(options.logit_bias.values()))
        if options.uses_history:
            self.prompt = _tally(tokens[:prompt_length], vocab)
            self.answer = _tally(tokens[prompt_length:], vocab)

    def adjust(self, logits: mx.array) -> mx.array:
        options = self.options
        if self.bias is not None:
            logits = logits + self.bias
        if self.answer is not None:
            penalty = options.repetition_penalty
            repeated = mx.where(logits < 0, logits * penalty, logits / penalty)
            logits = mx.where(self.prompt + self.answer > 0, repeated, logits)
            logits = logits - options.frequency_penalty * self.answer
            logits = logits - options.presence_penalty * (self.answer > 0)
        return logits

    def observe(self, token: mx.array) -> mx.array:
        assert self.answer is not None
        self.answer = self.answer + (mx.arange(len(self.answer), dtype=token.dtype) == token)
        return self.answer


@dataclass(frozen=True)
class SamplerOutput:
    """Tokens that the device may still be working on."""

    tokens: mx.array  # feeds the next step
    readable: mx.array  # a copy for the host: on CUDA, reading an array moves its buffer
    reports: dict[int, tuple[mx.array, ...]]
    counts: list[mx.array]

    @property
    def arrays(self) -> list[object]:
        return [self.tokens, self.readable, self.reports, self.counts]

    def read(self, download: Download | None = None) -> list[Token | None]:
        """None stands for a row whose logits were not numbers."""
        ids = (download(self.readable).view(np.uint32) if download else self.readable).tolist()
        tokens = [None if token == _NO_TOKEN else Token(token) for token in ids]
        for row, (own, best, values) in self.reports.items():
            ranked = sorted(zip(best.tolist(), values.tolist(), strict=True), key=lambda p: -p[1])
            tokens[row] = tokens[row] and Token(ids[row], own.item(), tuple(ranked))
        return tokens


def sample(
    logits: mx.array,
    samplers: Sequence[Sampler],
    positions: Sequence[int],
    upload: Upload = mx.array,
) -> SamplerOutput:
    options = [sampler.options for sampler in samplers]
    if any(each.logit_bias or each.uses_history for each in options):
        rows = logits.astype(mx.float32)
        logits = mx.stack([sampler.adjust(rows[row, :]) for row, sampler in enumerate(samplers)])
    drawn = [row for row, each in enumerate(options) if each.temperature >= MIN_TEMPERATURE]
    if len(drawn) == len(options):
        tokens = _draw(logits, options, positions, upload)
    else:
        tokens = mx.argmax(logits, axis=-1)
        if drawn:
            order = np.arange(len(options), dtype=np.uint32)
            order[drawn] = len(options) + np.arange(len(drawn))
            chosen = [options[row] for row in drawn], [positions[row] for row in drawn]
            own = _draw(gather_rows(logits, upload(np.array(drawn, np.uint32))), *chosen, upload)
            tokens = gather_rows(mx.concatenate([tokens, own]), upload(order)).astype(mx.uint32)
    reports = {
        row: _report(logits[row, :], tokens[row : row + 1], each.logprobs)
        for row, each in enumerate(options)
        if each.logprobs is not None
    }
    counts = [
        sampler.observe(tokens[row : row + 1])
        for row, sampler in enumerate(samplers)
        if sampler.answer is not None
    ]
    # A NaN is passed on by the maximum. Biases and masks leave at least one logit finite.
    readable = mx.where(abs(logits.max(axis=-1)) < mx.inf, tokens, _NO_TOKEN)
    return SamplerOutput(tokens, readable, reports, counts)


def _draw(
    logits: mx.array, options: Sequence[SamplingParams], positions: Sequence[int], upload: Upload
) -> mx.array:
    vocab = logits.shape[-1]
    columns = [
        (
            o.temperature,
            min(o.top_k or vocab, vocab),
            o.top_p,
            o.min_p,
            Random(f"{o.seed}:{at}").random(),
        )
        for o, at in zip(options, positions, strict=True)
    ]
    table = upload(np.array(columns, np.float32))
    temperature, top_k, top_p, min_p, uniform = mx.split(table, 5, axis=1)
    weights = mx.softmax(logits.astype(mx.float32) / temperature, axis=-1)
    floor = min_p * weights.max(axis=-1, keepdims=True)
    if any(each.top_k or each.top_p < 1 for each in options):
        ranked = -mx.sort(-weights, axis=-1)
        mass = mx.cumsum(ranked, axis=-1)
        last = top_k.astype(mx.int32) - 1
        nucleus = (mass < top_p * take_along_rows(mass, last)).sum(-1, keepdims=True)
        last = mx.where(top_p < 1, mx.minimum(last, nucleus), last)
        floor = mx.maximum(floor, take_along_rows(ranked, last))
    kept = (weights >= floor) & (weights > 0)
    mass = mx.cumsum(weights * kept, axis=-1) * kept
    return mx.argmax(kept & (mass >= uniform * mass.max(axis=-1, keepdims=True)), axis=-1)


def _report(logits: mx.array, token: mx.array, alternatives: int) -> tuple[mx.array, ...]:
    logits = logits.astype(mx.float32)
    logprobs = logits - mx.logsumexp(logits)
    count = min(alternatives, len(logits))
    best = mx.argpartition(-logprobs, count - 1)[:count] if count else mx.zeros(0, mx.uint32)
    return gather_rows(logprobs, token), mx.contiguous(best), gather_rows(logprobs, best)


def _tally(tokens: Sequence[int], vocab: int, weights: Sequence[float] | None = None) -> mx.array:
    totals = np.bincount(np.array(tokens, np.int64), weights, vocab)
    return mx.array(totals[:vocab].astype(np.float32))
