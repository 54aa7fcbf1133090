"""Describe a step's sequences as `SamplingMetadata`, and have a backend's sampler sample them.

A token's random number depends only on the seed and the token's position, and its penalties only
on the tokens before it. So a seeded completion is the same in any batch, after preemption and
under speculative decoding, and a rejected draft token leaves nothing to undo here.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from random import Random
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from launcher.engine.model.sampling import (
    Acceptance,
    RowParams,
    Sampler,
    SamplerOutput,
    SamplingMetadata,
    UniformChoice,
    Upload,
)
from launcher.engine.protocol.request import Failure, SamplingParams
from launcher.engine.protocol.scheduler_output import Mask, SamplingState, ScheduledSeq
from launcher.engine.sample.penalties import TokenHistory, token_counts
from launcher.engine.sample.structured_output import gather_masks, pack_masks

MIN_TEMPERATURE = 1e-5  # a lower one means greedy decoding, since dividing by it would overflow
# Draft tokens are sampled at this share of the request's temperature. Where a drafter is unsure,
# that is partly its own ignorance, and then its likelier tokens are the better guess.
_DRAFT_TEMPERATURE_SHARE = 0.8

# The sequences that sample in a step, each with its key. A sequence has a row of logits for each
# of its input tokens, draft tokens included.
Decoding = Sequence[tuple[int, ScheduledSeq]]
# Samples each sequence's next draft token, given its logits and the earlier tokens at each depth.
# It must be called once for each depth, in order.
SampleChain = Callable[[mx.array, Sequence[mx.array]], mx.array]


class DraftRow(NamedTuple):
    """A row of a drafter's logits."""

    seq: ScheduledSeq
    depth: int  # how many of the sequence's draft tokens come before this one


class BatchSampler:
    """Samples the steps of one executor, in which every sequence has its own parameters."""

    def __init__(self, sampler: Sampler, vocab_size: int) -> None:
        self._sampler = sampler
        self._vocab_size = vocab_size
        self._histories: dict[int, TokenHistory] = {}  # by key, for the sequences with penalties
        self._bias_rows: dict[int, int] = {}  # by key, for the sequences with a logit bias
        self._biases: mx.array | None = None

    def prepare(self, states: Sequence[SamplingState]) -> None:
        """Set up the sequences that sample from now on, and drop the state of all others."""
        self._histories = {
            state.key: self._histories.get(state.key) or self._make_history(state)
            for state in states
            if state.request.sampling.uses_history
        }
        biased = [state for state in states if state.request.sampling.logit_bias]
        bias_rows = {state.key: row for row, state in enumerate(biased, start=1)}
        if bias_rows != self._bias_rows:
            self._bias_rows = bias_rows
            self._biases = None  # free the old rows first
            if biased:
                self._biases = self._make_biases([state.request.sampling for state in biased])

    def needs_masks(self, decoding: Decoding) -> bool:
        """Return whether the step must call `compute_masks`, which needs its input on the host."""
        return any(_may_be_masked(seq) for _, seq in decoding)

    def compute_masks(
        self, decoding: Decoding, input_ids: Sequence[int]
    ) -> tuple[list[Mask | None], dict[int, Failure]]:
        """Return a mask for each row, and by key the failures of the sequences that got none.

        `input_ids` has the step's input tokens if only the device had them, and is otherwise empty.
        """
        masks, failures = gather_masks(decoding, input_ids, self._vocab_size)
        start = 0
        for _, seq in decoding:
            rows = slice(start, start + seq.length)
            if (state := seq.sampling_state) and state.processors:
                seq_input_ids = input_ids[rows] or seq.tokens
                masks[rows] = state.processors.restrict(
                    masks[rows], state.tokens, seq.position, seq_input_ids, self._vocab_size
                )
            start = rows.stop
        return masks, failures

    def sample(
        self,
        logits: mx.array,
        decoding: Decoding,
        input_ids: mx.array | None,
        masks: Sequence[Mask | None],
        upload: Upload,
    ) -> SamplerOutput:
        """Build the graph that samples a token from each row of `logits`. Nothing is evaluated.

        `input_ids` is each row's input token, or None if the sequences' own tokens hold them all.
        `masks` is empty if no row has one.
        """
        seqs = [(seq.sampling_state, seq) for _, seq in decoding if seq.sampling_state]
        if not any(masks) and all(state.request.sampling.is_plain_greedy for state, _ in seqs):
            return self._sampler(logits, SamplingMetadata(self._vocab_size), upload)
        rows = []
        histories = []
        num_logprobs = []
        for state, seq in seqs:
            history = self._history_of(state)
            for position in range(seq.position + 1, seq.position + 1 + seq.length):
                # Draft tokens, and the token of a step in flight, are known only to the device.
                num_pending = 0
                if history and input_ids is not None:
                    num_pending = position - max(len(state.tokens), seq.position)
                rows.append(self._row_params(state, position, num_pending))
            histories += [history] * seq.length
            count = state.request.sampling.logprobs
            num_logprobs += [count and min(count, self._vocab_size)] * seq.length
        metadata = SamplingMetadata(
            self._vocab_size,
            np.array(rows, np.float32),
            num_logprobs,
            token_counts(histories),
            input_ids if any(row.num_pending for row in rows) else None,
            self._biases,
            pack_masks(masks, self._vocab_size) if any(masks) else None,
        )
        return self._sampler(logits, metadata, upload)

    def sample_drafts(
        self,
        logits: mx.array,
        draft_rows: Sequence[DraftRow],
        previous_drafts: mx.array | None,
        upload: Upload,
    ) -> mx.array:
        """Return a lazy draft token for each row of a drafter's logits.

        Each is sampled with the settings and the random number that the target model will have at
        its position, so similar logits give the same token. Masks and biases are left out, and of
        the earlier draft tokens the penalties count only each row's in `previous_drafts`.
        """
        metadata = self._draft_metadata(draft_rows, int(previous_drafts is not None))
        return self._sample_drafts(logits, metadata, previous_drafts, upload)

    def chain_sampler(
        self, seqs: Sequence[ScheduledSeq], acceptance: Acceptance, upload: Upload
    ) -> SampleChain:
        """Prepare to sample drafts as `sample_drafts` does, after tokens that the host lacks.

        `seqs` are placed as if no token had been rejected, and have equally many draft tokens.
        `acceptance.tokens` needs a spare column for each of those but the last.
        """
        last_depth = seqs[0].num_draft_tokens - 1
        width = acceptance.tokens.shape[1]
        # One table serves every depth, so that it is built and uploaded once.
        metadata = self._draft_metadata([DraftRow(seq, last_depth) for seq in seqs], width)
        candidates = None if metadata.all_greedy else _uniforms_back(seqs, last_depth, width)
        upload = _uploading_once(upload)
        pending_ids = acceptance.tokens

        def sample(logits: mx.array, drafts: Sequence[mx.array]) -> mx.array:
            nonlocal pending_ids
            if candidates is None:
                return self._sample_drafts(logits, metadata, None, upload)
            if drafts and metadata.counts:
                pending_ids = mx.concatenate([pending_ids[:, 1:], drafts[-1][:, None]], axis=1)
            choice = UniformChoice(candidates, acceptance.num_rejected, last_depth - len(drafts))
            at_depth = replace(metadata, uniforms=choice)
            return self._sample_drafts(logits, at_depth, pending_ids, upload)

        return sample

    def _draft_metadata(self, draft_rows: Sequence[DraftRow], num_pending: int) -> SamplingMetadata:
        states = [seq.sampling_state for seq, _ in draft_rows if seq.sampling_state]
        histories = list(map(self._history_of, states))
        max_temperature = max(state.request.sampling.temperature for state in states)
        if max_temperature < MIN_TEMPERATURE and not any(histories):
            return SamplingMetadata(self._vocab_size)
        rows = []
        for (seq, depth), state, history in zip(draft_rows, states, histories, strict=True):
            row = self._row_params(state, seq.position + 1 + depth, num_pending if history else 0)
            temperature = row.temperature * _DRAFT_TEMPERATURE_SHARE
            rows.append(row._replace(temperature=temperature, bias_row=0))
        table = np.array(rows, np.float32)
        return SamplingMetadata(
            self._vocab_size, table, [None] * len(rows), token_counts(histories)
        )

    def _sample_drafts(
        self,
        logits: mx.array,
        metadata: SamplingMetadata,
        pending_ids: mx.array | None,
        upload: Upload,
    ) -> mx.array:
        num_missing = self._vocab_size - logits.shape[1]  # a draft model's may be fewer
        if num_missing > 0 and not metadata.all_greedy:
            logits = mx.pad(logits, [(0, 0), (0, num_missing)], constant_values=-mx.inf)
        if metadata.counts:
            metadata = replace(metadata, input_ids=pending_ids)
        return self._sampler(logits, metadata, upload).tokens

    def _history_of(self, state: SamplingState) -> TokenHistory | None:
        """Return the up-to-date token counts of a sequence, if it has penalties."""
        history = self._histories.get(state.key)
        if history:
            history.catch_up(state.tokens)
        return history

    def _row_params(
        self, state: SamplingState, position: int, num_pending: int
    ) -> RowParams[float]:
        """Return the parameters for the token at `position`. A greedy row has no filters."""
        params = state.request.sampling
        is_random = params.temperature >= MIN_TEMPERATURE
        return RowParams(
            temperature=params.temperature if is_random else 0,
            top_k=params.top_k if is_random and params.top_k < self._vocab_size else 0,
            top_p=params.top_p if is_random else 1,
            log_min_p=math.log(params.min_p) if params.min_p else -math.inf,
            uniform=_uniform(params.seed, position) if is_random else 0,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            bias_row=self._bias_rows.get(state.key, 0),
            num_pending=num_pending,
        )

    def _make_history(self, state: SamplingState) -> TokenHistory:
        request = state.request
        counts_prompt = request.sampling.repetition_penalty != 1
        return TokenHistory(state.tokens, len(request.prompt), counts_prompt, self._vocab_size)

    def _make_biases(self, biased: Sequence[SamplingParams]) -> mx.array:
        """Return a row of zeros, and then each sequence's biases over the whole vocabulary."""
        vocab_size = self._vocab_size
        biases = np.zeros((len(biased), vocab_size), np.float32)
        for row, params in zip(biases, biased, strict=True):
            amounts = list(params.logit_bias.values())
            row[:] = np.bincount(list(params.logit_bias), amounts, vocab_size)[:vocab_size]
        # Padding also moves them to the device: CUDA's kernels read an array of the host's slowly.
        return mx.pad(mx.array(biases), [(1, 0), (0, 0)])


@lru_cache(maxsize=256)  # seeding is slow, and drafts ask for a position several times
def _uniform(seed: int | None, position: int) -> float:
    return Random(f"{seed}:{position}").random()


def _uniforms_back(seqs: Sequence[ScheduledSeq], depth: int, count: int) -> np.ndarray:
    """Return `count` random numbers for each sequence, backwards from its draft at `depth`."""
    uniforms = [
        [_uniform(state.request.sampling.seed, seq.position + 1 + depth - n) for n in range(count)]
        for seq in seqs
        if (state := seq.sampling_state)
    ]
    return np.array(uniforms, np.float32)


def _uploading_once(upload: Upload) -> Upload:
    """Return an `upload` that gives the same array again for the same values."""
    arrays: dict[tuple[tuple[int, ...], bytes], mx.array] = {}

    def upload_once(values: np.ndarray) -> mx.array:
        key = values.shape, values.tobytes()
        if key not in arrays:
            arrays[key] = upload(values)
        return arrays[key]

    return upload_once


def _may_be_masked(seq: ScheduledSeq) -> bool:
    state = seq.sampling_state
    if state and state.processors and not state.matcher:
        return state.processors.may_restrict(state.tokens, seq.position + seq.length)
    return bool(state and state.matcher)
