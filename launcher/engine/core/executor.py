"""Execute the scheduler's output on the device: update KV blocks, run the model and sample."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise

import mlx.core as mx
import numpy as np

from launcher.engine.core.allocator import Allocator
from launcher.engine.model.backend import choose_sampler
from launcher.engine.model.runner import ModelRunner
from launcher.engine.model.sampling import Readable, SamplerOutput, Upload
from launcher.engine.protocol.request import Failure, Token
from launcher.engine.protocol.scheduler_output import (
    DRAFT_NAN,
    Mask,
    ModelRunnerOutput,
    ScheduledSeq,
    SchedulerOutput,
)
from launcher.engine.sample.batch_sampler import BatchSampler
from launcher.engine.sample.logprobs import ModelForward, compute_prompt_logprobs
from launcher.engine.spec_decode.proposer import Proposer

Pending = Callable[[], ModelRunnerOutput]  # call it to wait for a step's output

_NAN_FAILURE = Failure(
    "engine_error",
    "The model's output is NaN or infinite. Its weights may be damaged: fetch or convert it "
    "again. If it overflows in float16, use --dtype bfloat16.",
)


class Executor:
    """Launches steps on the device without waiting for their output."""

    def __init__(
        self,
        runner: ModelRunner,
        proposer: Proposer,
        allocator: Allocator,
        vocab_size: int,
    ) -> None:
        self.runner = runner
        self.proposer = proposer
        self.allocator = allocator
        self.distributed_forward: ModelForward | None = None  # a cluster's `runner.forward`
        self.counts: Counter[str] = Counter()
        self._vocab_size = vocab_size
        self._sampler = BatchSampler(choose_sampler(runner.backends), vocab_size)
        self._last_sampled: SamplerOutput | None = None

    def run(self, scheduler_output: SchedulerOutput) -> Pending | None:
        """Launch one step. Return None if the step has no output, as when it only prefills."""
        if not scheduler_output.continues:
            self.prepare(scheduler_output)
        if self.runner.encoder:
            self.runner.encoder.run(
                scheduler_output.encoder, self.runner.layerwise_eval.after_layer
            )
        has_encoded = bool(scheduler_output.encoder.work)
        return self.execute(
            scheduler_output.scheduled_seqs, scheduler_output.continues, has_encoded
        )

    def execute(
        self, scheduled_seqs: list[ScheduledSeq], continues: bool = False, has_encoded: bool = False
    ) -> Pending | None:
        """Launch the forward pass and sampling for sequences of the step that was prepared last.

        With `continues`, the input is the tokens that the previous step sampled.
        """
        output = ModelRunnerOutput(has_encoded=has_encoded)
        forward = self.distributed_forward or self.proposer.forward

        # A chunk that needs prompt logprobs takes a forward pass of its own.
        logprob_chunks, batch = [], []
        for scheduled in scheduled_seqs:
            if state := scheduled.prompt_logprobs_for:
                tokens = compute_prompt_logprobs(forward, scheduled, state, self._vocab_size)
                output.prompt_logprobs[state.key] = tokens or _NAN_FAILURE
                logprob_chunks.append(scheduled)
            else:
                batch.append(scheduled)

        batch, input_ids = self._prepare_inputs(batch, continues)
        output.scheduled_seqs = [*batch, *logprob_chunks]
        output.draft_prefilled = _num_proposals(batch) == 0 < _num_proposals(scheduled_seqs)
        # A decoding sequence has one row of logits for each input token, draft tokens included.
        decoding = [(seq.sampling_state.key, seq) for seq in batch if seq.sampling_state]
        verified_ids = input_ids if any(seq.num_draft_tokens for seq in batch) else None
        needs_masks = self._sampler.needs_masks(decoding)
        # Masks are computed from the input while the model runs, so then its copy goes first.
        host_input_ids = self._copy_for_host(verified_ids) if needs_masks else None
        logits, pending_state = forward(batch, input_ids)
        if scheduled_seqs:
            self.allocator.count_step()
        if logits is None:
            return (lambda: output) if output.prompt_logprobs else None

        masks: list[Mask | None] = []
        if needs_masks:
            mx.async_eval(logits, pending_state)
            mask_inputs = host_input_ids
            if continues and self._last_sampled:
                mask_inputs = self._last_sampled.host_tokens
            mask_input_ids = [] if mask_inputs is None else mask_inputs.tolist()
            masks, failures = self._sampler.compute_masks(decoding, mask_input_ids)
            output.sampled |= failures
        else:
            host_input_ids = self._copy_for_host(verified_ids)

        sampled = self._sampler.sample(logits, decoding, input_ids, masks, self._upload)
        del logits
        if self.runner.graph_runner:
            sampled = sampled.downloaded(self.runner.graph_runner.start_download)
        self._last_sampled = sampled
        mx.async_eval(sampled.arrays, pending_state)
        self.proposer.observe([seq for _, seq in decoding], sampled.tokens)
        if verified_ids is not None:
            chain_sampler = partial(self._sampler.chain_sampler, upload=self._upload)
            self.proposer.draft_ahead(verified_ids, chain_sampler)
        return partial(self._collect_output, output, decoding, sampled, host_input_ids)

    def reset(self) -> None:
        """Wait for the device, and drop the state of all sequences."""
        mx.synchronize()
        self.runner.reset()
        self.proposer.reset()
        self._sampler.prepare([])
        self._last_sampled = None

    def prepare(self, scheduler_output: SchedulerOutput) -> None:
        """Set up a step's sampler, memory limits and KV blocks."""
        scheduled_seqs = scheduler_output.scheduled_seqs
        self._sampler.prepare([seq.sampling_state for seq in scheduled_seqs if seq.sampling_state])

        active_bytes = scheduler_output.active_bytes
        self.allocator.set_step_limits(scheduler_output.buffer_bytes, active_bytes)
        # Activations are reserved for two layers, so one layer's may remain when the next starts.
        layer_bytes = scheduler_output.working_bytes // 2
        max_bytes = self.allocator.weights_bytes + active_bytes + layer_bytes
        self.runner.layerwise_eval.max_active_bytes = max_bytes
        self.proposer.prepare(scheduler_output)
        self.runner.apply(scheduler_output.blocks)

    @property
    def _upload(self) -> Upload:
        return self.runner.graph_runner.upload if self.runner.graph_runner else mx.array

    def _copy_for_host(self, token_ids: mx.array | None) -> Readable | None:
        """Start making a copy that the host may read. On CUDA, a read moves an array's buffer."""
        if token_ids is None:
            return None
        if self.runner.graph_runner:
            return self.runner.graph_runner.start_download(token_ids)
        copy = token_ids.astype(mx.int32)
        mx.async_eval(copy)
        return copy

    def _prepare_inputs(
        self, scheduled_seqs: list[ScheduledSeq], continues: bool
    ) -> tuple[list[ScheduledSeq], mx.array | None]:
        """Return the sequences as they will run, and their input ids as an array on the device.

        The array is None unless the step continues the previous one or verifies draft tokens. A
        sequence comes back with the number of draft tokens that were really proposed.
        """
        if continues and self._last_sampled:
            return scheduled_seqs, self._last_sampled.tokens
        if not any(scheduled.num_draft_tokens for scheduled in scheduled_seqs):
            return scheduled_seqs, None
        if (ready_ids := self.proposer.ready_inputs(scheduled_seqs)) is not None:
            return scheduled_seqs, ready_ids
        requested = [scheduled for scheduled in scheduled_seqs if scheduled.needs_proposal]
        sample = partial(self._sampler.sample_drafts, upload=self._upload)
        drafts = self.proposer.propose(requested, sample) if requested else {}
        known = [(*scheduled.tokens, *scheduled.draft_token_ids) for scheduled in scheduled_seqs]
        known_ids = self._upload(np.array(list(chain(*known)), np.uint32))
        batch, input_ids = [], []
        bounds = pairwise(accumulate(map(len, known), initial=0))
        for scheduled, (start, stop) in zip(scheduled_seqs, bounds, strict=True):
            input_ids.append(known_ids[start:stop])
            num_draft_tokens = len(scheduled.draft_token_ids)
            if scheduled.needs_proposal and scheduled.key in drafts:
                input_ids.append(drafts[scheduled.key])
                num_draft_tokens = len(drafts[scheduled.key])
            batch.append(scheduled._replace(num_draft_tokens=num_draft_tokens))
        return batch, mx.concatenate(input_ids) if drafts else known_ids

    def _collect_output(
        self,
        output: ModelRunnerOutput,
        decoding: list[tuple[int, ScheduledSeq]],
        sampled: SamplerOutput,
        host_input_ids: Readable | None,
    ) -> ModelRunnerOutput:
        """Wait for the sampled tokens, verify the draft tokens, and fill in `output`."""
        row_tokens = sampled.read()
        input_ids = host_input_ids.tolist() if host_input_ids is not None else []
        start = 0
        for key, scheduled in decoding:
            stop = start + scheduled.length
            tokens = [token for token in row_tokens[start:stop] if token]
            if len(tokens) < scheduled.length or key in output.sampled:
                failure = DRAFT_NAN if scheduled.num_draft_tokens else _NAN_FAILURE
                output.sampled.setdefault(key, failure)  # a grammar's failure comes first
            else:
                # Every token is the target model's own sample. The draft tokens only decide how
                # many of the samples are valid.
                num_accepted = _num_accepted(input_ids[start + 1 : stop], tokens)
                output.sampled[key] = tokens[: num_accepted + 1]
                if scheduled.num_draft_tokens:
                    self.counts.update(
                        drafts=1,
                        accepted_drafts=int(num_accepted > 0),
                        draft_tokens=scheduled.num_draft_tokens,
                        accepted_tokens=num_accepted,
                    )
            start = stop
        return output


def _num_proposals(scheduled_seqs: Sequence[ScheduledSeq]) -> int:
    return sum(scheduled.needs_proposal for scheduled in scheduled_seqs)


def _num_accepted(draft_token_ids: Sequence[int], sampled: Sequence[Token]) -> int:
    """Count the leading draft tokens that equal the target model's samples."""
    num_accepted = 0
    for draft_token_id, token in zip(draft_token_ids, sampled, strict=False):
        if draft_token_id != token.id:
            break
        num_accepted += 1
    return num_accepted
