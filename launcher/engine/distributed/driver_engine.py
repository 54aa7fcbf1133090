"""Rank 0's engine. It keeps several microbatches in flight, so all pipeline stages work at once.

Every rank runs the same forward passes in the same order, and rank 0 is the last stage. Prefill
chunks produce no output, so a new step may be scheduled while they are in flight. Decoding
sequences are split into microbatches, and each microbatch starts its next pass as soon as it has
its tokens. That pass is announced to the other ranks while the tokens are still being sampled.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from launcher.engine.core.engine import Engine
from launcher.engine.distributed.worker_group import WorkerGroup
from launcher.engine.protocol.request import EngineOutput
from launcher.engine.protocol.scheduler_output import (
    ModelRunnerOutput,
    ScheduledSeq,
    SchedulerOutput,
)
from launcher.engine.scheduling.memory_monitor import MemoryStatus


class _Microbatch(NamedTuple):
    """Sequences that pass through the ranks together, and have yet to run on rank 0."""

    scheduled_seqs: list[ScheduledSeq]
    start_time: float
    to_prepare: SchedulerOutput | None = None  # on a step's first microbatch, that step


@dataclass
class DriverEngine(Engine):
    """An engine that schedules and samples for a whole cluster."""

    workers: WorkerGroup
    max_microbatches: int
    _in_flight: deque[_Microbatch] = field(default_factory=deque, init=False)

    @property
    def has_step_in_flight(self) -> bool:
        return bool(self._in_flight)

    def step(self) -> list[EngineOutput]:
        """Run one step. A failure is not recovered from, since a transfer may be half done."""
        self._poll_memory_if_due()
        return self._advance_pipeline() + self.scheduler.take_failures()

    def _advance_pipeline(self) -> list[EngineOutput]:
        """Schedule a step if the pipeline has room. Once it is full, finish the oldest work."""
        if self._may_schedule:
            scheduler_output = self._schedule()
            self._launch(scheduler_output)
            while self._in_flight and not scheduler_output.scheduled_seqs:
                self._finish_microbatch(self._in_flight.popleft())
            if self._may_schedule:
                return []
        return self._finish_microbatch(self._in_flight.popleft())

    @property
    def _may_schedule(self) -> bool:
        """Whether the pipeline has room, and holds no output that the scheduler must see first."""
        awaits_output = any(
            scheduled.wants_logits
            for microbatch in self._in_flight
            for scheduled in microbatch.scheduled_seqs
        )
        return not awaits_output and len(self._in_flight) < self.max_microbatches

    def _launch(self, scheduler_output: SchedulerOutput) -> None:
        """Send a step to the other ranks, and queue its microbatches for rank 0."""
        scheduled_seqs = scheduler_output.scheduled_seqs
        # Some passes cannot be sent ahead: draft tokens are unknown until the draft model has run
        # on rank 0, and a chunk with prompt logprobs takes a pass of its own.
        sends_ahead = scheduled_seqs and not any(
            seq.num_draft_tokens or seq.prompt_logprobs_for for seq in scheduled_seqs
        )
        batches = self._split(scheduled_seqs) if sends_ahead else [scheduled_seqs]
        self.workers.prepare(scheduler_output)
        if sends_ahead:
            for batch in batches:
                self.workers.announce(batch)
                self.workers.feed(batch)
        now = self.clock()
        self._in_flight.append(_Microbatch(batches[0], now, scheduler_output))
        self._in_flight.extend(_Microbatch(batch, now) for batch in batches[1:])

    def _split(self, scheduled_seqs: list[ScheduledSeq]) -> list[list[ScheduledSeq]]:
        """Split a step into microbatches: one for the prefill chunks, and several for decoding.

        The chunks go last, where they delay no token, unless a sequence decodes after its own
        chunk in this step.
        """
        chunks = [seq for seq in scheduled_seqs if not seq.sampling_state]
        decoding = [seq for seq in scheduled_seqs if seq.sampling_state]
        num_batches = self.max_microbatches if self.scheduler.can_continue_decode else 1
        bounds = [len(decoding) * index // num_batches for index in range(num_batches + 1)]
        decode_batches = [decoding[start:stop] for start, stop in pairwise(bounds)]
        chunks_first = any(
            seq.block_table is chunk.block_table for seq in decoding for chunk in chunks
        )
        batches = [chunks, *decode_batches] if chunks_first else [*decode_batches, chunks]
        return [batch for batch in batches if batch]

    def _finish_microbatch(self, microbatch: _Microbatch) -> list[EngineOutput]:
        """Run rank 0's stage of a microbatch, sample, and launch its next decode pass if any."""
        scheduler = self.scheduler
        if microbatch.to_prepare:
            self.executor.prepare(microbatch.to_prepare)
        pending = self.executor.execute(microbatch.scheduled_seqs)
        if not pending:
            return []
        keys = {seq.sampling_state.key for seq in microbatch.scheduled_seqs if seq.sampling_state}
        next_decode = scheduler.schedule_next_decode(keys)
        if next_decode:
            self.workers.announce(next_decode.scheduled_seqs)
        output = pending()
        now = self.clock()
        if next_decode:
            batch = [_with_sampled_token(seq, output) for seq in next_decode.scheduled_seqs]
            self.workers.feed(batch)
            self._in_flight.append(_Microbatch(batch, now))
        else:
            # Stop the other microbatches too, so that the scheduler can make a new decision.
            scheduler.can_continue_decode = False
        return scheduler.update_from_output(output, now, microbatch.start_time)

    def read_memory_status(self) -> MemoryStatus:
        """Return rank 0's status with the lowest ceilings of all ranks, and any emergency."""
        local = super().read_memory_status()
        remote = self.workers.ceilings()
        return replace(
            local,
            ceiling_bytes=min([local.ceiling_bytes, *(rank.ceiling_bytes for rank in remote)]),
            emergency=local.emergency or any(rank.emergency for rank in remote),
            solo_ceiling_bytes=min(
                [local.solo_ceiling_bytes, *(rank.solo_ceiling_bytes for rank in remote)]
            ),
        )


def _with_sampled_token(scheduled: ScheduledSeq, output: ModelRunnerOutput) -> ScheduledSeq:
    """Return `scheduled` with the token that it has just sampled as its input.

    A sequence that has just ended was announced already, so it takes one idle step.
    """
    sampled = output.sampled[scheduled.sampling_state.key] if scheduled.sampling_state else None
    return scheduled._replace(tokens=[sampled[-1].id]) if isinstance(sampled, list) else scheduled
