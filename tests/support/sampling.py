"""Run a sampler on made-up rows, and compare it with the textbook method: a sort, in float64."""

from random import Random
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.protocol.scheduler_output import SamplingState, ScheduledSeq
from launcher.engine.sample.batch_sampler import BatchSampler
from launcher.engine.sample.sampler import sample


class Row(NamedTuple):
    """A sequence that samples. It has one more row of logits for each pending (draft) token."""

    params: SamplingParams
    tokens: list
    prompt_length: int
    pending: list = ()
    allowed: np.ndarray | None = None


def sample_rows(logits, rows, vocab_size=None, sampler=sample):
    batch_sampler = BatchSampler(sampler, vocab_size or logits.shape[1])
    decoding, input_ids, masks = [], [], []
    for key, row in enumerate(rows):
        request = Request(key, row.tokens[: row.prompt_length], sampling=row.params)
        state = SamplingState(key, request, row.tokens)
        position = len(row.tokens) - 1
        decoding.append(
            (key, ScheduledSeq(row.tokens[-1:], position, {}, True, state, len(row.pending)))
        )
        input_ids += [row.tokens[-1], *row.pending]
        mask = None
        if row.allowed is not None:
            mask = np.packbits(row.allowed, bitorder="little").tobytes() + bytes(4)
        masks += [mask] * (1 + len(row.pending))
    batch_sampler.prepare([seq.sampling_state for _, seq in decoding])
    return batch_sampler.sample(logits, decoding, mx.array(input_ids, mx.uint32), masks, mx.array)


def varied_rows(vocab_size, dtype):
    """Return padded logits, and rows that cover every option, on flat and peaked distributions."""
    random = np.random.default_rng(vocab_size)
    options = [
        {"temperature": 0},
        {"temperature": 0, "presence_penalty": 9, "logprobs": 0},
        {},
        {"temperature": 1.7, "min_p": 0.05},
        {"top_k": 1},
        {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "logprobs": 5},
        {"top_k": 100, "temperature": 2},
        {"top_k": 200, "temperature": 2, "logprobs": 20},
        {"top_k": 250, "top_p": 0.9, "temperature": 1.5},
        {"top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.3, "logprobs": 3},
        {"top_p": 0.3, "min_p": 0.01, "frequency_penalty": 0.7, "logprobs": 3},
        {"top_p": 0.0},
        {"logit_bias": {3: 12, vocab_size - 1: 11, 5: -100}, "top_k": 3, "logprobs": 4},
    ]
    rows, logits = [], []
    for spread in (0.5, 4):
        for option in options:
            seed = len(rows)
            favourites = random.integers(0, vocab_size, 6).tolist()
            tokens = random.choice(favourites[:5], 7).tolist()
            pending = [favourites[5], tokens[-1], favourites[5]] if seed % 4 == 1 else ()
            allowed = random.random(vocab_size) < 0.3 if seed % 3 == 2 else None
            params = SamplingParams(**{"temperature": 1, "seed": seed, **option})
            rows.append(Row(params, tokens, 3 + 4 * (seed % 5 == 0), pending, allowed))
            values = random.normal(0, spread, (1 + len(pending), vocab_size + 24))
            values[:, favourites] += 4 * spread
            values[:, vocab_size:] = 99
            logits.append(values)
    return mx.array(np.concatenate(logits)).astype(dtype), rows


def assert_sampled_as_by_a_sort(tokens, logits, rows):
    cases = [(row, count) for row in rows for count in range(1 + len(row.pending))]
    all_logits = np.array(logits.astype(mx.float32), np.float64)[:, :-24]
    for token, values, (row, count) in zip(tokens, all_logits, cases, strict=True):
        params = row.params
        history = [*row.tokens, *row.pending[:count]]
        values = _processed(values, row, history)
        if params.temperature:
            probs = _probabilities(values, params)
            uniform = Random(f"{params.seed}:{len(history)}").random()
            end = probs[: token.id + 1].sum()
            assert probs[token.id] and end - probs[token.id] - 2e-5 < uniform < end + 2e-5, params
        else:
            assert token.id == values.argmax()
        if params.logprobs is None:
            assert token.logprob is None
            continue
        logprobs = values - np.logaddexp.reduce(values)
        top_ids = np.argsort(-values, kind="stable")[: params.logprobs].tolist()
        assert [token_id for token_id, _ in token.alternatives] == top_ids
        reported = [token.logprob, *(logprob for _, logprob in token.alternatives)]
        assert reported == pytest.approx(logprobs[[token.id, *top_ids]], abs=1e-4)


def _processed(values, row, history):
    params = row.params
    for token_id, bias in params.logit_bias.items():
        values[token_id] += bias
    for token_id in set(history):
        penalty = params.repetition_penalty
        values[token_id] *= penalty if values[token_id] < 0 else 1 / penalty
        if count := history[row.prompt_length :].count(token_id):
            values[token_id] -= params.presence_penalty + count * params.frequency_penalty
    return values if row.allowed is None else np.where(row.allowed, values, -np.inf)


def _probabilities(values, params):
    probs = np.exp((values - values.max()) / params.temperature)
    ranked = np.sort(probs)[::-1][: params.top_k or None]
    if params.top_p < 1:
        ranked = ranked[: 1 + (ranked.cumsum() < params.top_p * ranked.sum()).sum()]
    probs *= probs >= max(ranked[-1], params.min_p)
    return probs / probs.sum()
