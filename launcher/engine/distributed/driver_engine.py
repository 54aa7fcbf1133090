"""Rank 0's engine. It keeps several batches in flight, so that all stages work at once.

Every rank carries out the same orders in the same sequence, and rank 0 is the last to do so. So a
new step may be scheduled while prompt chunks are under way, since they give no results. Rows that
decode are parted into batches, and each goes round again as soon as it has its tokens. The
other ranks hear of that round while the tokens are still being sampled.
"""

from collections import deque
from dataclasses import dataclass, field, replace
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


class _Batch(NamedTuple):
    work: list[ScheduledSeq]
    began: float
    step: SchedulerOutput | None = None  # what must be prepared before it runs


@dataclass
class DriverEngine(Engine):
    peers: WorkerGroup = field(kw_only=True)
    batches: int = field(kw_only=True)

    def __post_init__(self) -> None:
        self._flight: deque[_Batch] = deque()
        super().__post_init__()

    @property
    def busy(self) -> bool:
        return bool(self._flight) or super().busy

    def _step(self) -> list[EngineOutput]:
        if self._may_schedule:
            step = self._schedule()
            self._launch(step)
            while self._flight and not step.scheduled_seqs:
                self._land(self._flight.popleft())
            if self._may_schedule:
                return []
        return self._land(self._flight.popleft())

    @property
    def _may_schedule(self) -> bool:
        awaited = any(each.wants_logits for batch in self._flight for each in batch.work)
        return not awaited and len(self._flight) < self.batches

    def _launch(self, step: SchedulerOutput) -> None:
        # A draft's tokens are not known until it runs here, and a scored chunk is a pass apart.
        early = step.scheduled_seqs and not any(
            each.num_draft_tokens or each.prompt_logprobs_for for each in step.scheduled_seqs
        )
        first, *others = self._divide(step.scheduled_seqs) if early else [step.scheduled_seqs]
        self.peers.prepare(step)
        for work in (first, *others) if early else ():
            self.peers.announce(work)
            self.peers.feed(work)
        now = self.clock()
        self._flight += [_Batch(first, now, step), *(_Batch(work, now) for work in others)]

    def _divide(self, work: list[ScheduledSeq]) -> list[list[ScheduledSeq]]:
        """Chunks go last, where nothing waits for them, unless a row goes on from one."""
        chunks, rows = (
            [w for w in work if not w.sampling_state],
            [w for w in work if w.sampling_state],
        )
        count = self.batches if self.scheduler.can_continue_decode else 1
        parted = [rows[len(rows) * n // count : len(rows) * (n + 1) // count] for n in range(count)]
        needed = any(row.block_table is chunk.block_table for row in rows for chunk in chunks)
        return list(filter(None, [chunks, *parted] if needed else [*parted, chunks]))

    def _land(self, batch: _Batch) -> list[EngineOutput]:
        scheduler = self.scheduler
        if batch.step:
            self.executor.prepare(batch.step)
        if not (pending := self.executor.execute(batch.work)):
            return []
        if step := scheduler.schedule_next_decode(
            {each.sampling_state.key for each in batch.work if each.sampling_state}
        ):
            self.peers.announce(step.scheduled_seqs)
        results, now = pending(), self.clock()
        if step:
            self.peers.feed(work := [_going_on(each, results) for each in step.scheduled_seqs])
            self._flight.append(_Batch(work, now))
        else:
            scheduler.can_continue_decode = (
                False  # the other batches come in too, for a new decision
            )
        return scheduler.update_from_output(results, now, batch.began)

    def step(self) -> list[EngineOutput]:
        """A failure is not survived, since the links may be in the middle of a transfer."""
        self._watch_when_due()
        return self._step() + self.scheduler.take_failures()

    def _read_machine(self) -> MemoryStatus:
        own, others = super()._read_machine(), self.peers.ceilings()
        return replace(
            own,
            ceiling_bytes=min([own.ceiling_bytes, *(each.ceiling_bytes for each in others)]),
            emergency=own.emergency or any(each.emergency for each in others),
            solo_ceiling_bytes=min(
                [own.solo_ceiling_bytes, *(rank.solo_ceiling_bytes for rank in others)]
            ),
        )


def _going_on(row: ScheduledSeq, results: ModelRunnerOutput) -> ScheduledSeq:
    """With the token that it has just sampled. A row that has ended takes one idle step."""
    sampled = results.sampled[row.sampling_state.key] if row.sampling_state else None
    return row._replace(tokens=[sampled[-1].id]) if isinstance(sampled, list) else row
