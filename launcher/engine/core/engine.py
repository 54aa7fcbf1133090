"""The engine: schedule, run, record."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from launcher.engine.backends.registry import sync_device
from launcher.engine.core.executor import Executor, Pending
from launcher.engine.protocol.request import EngineOutput, Request
from launcher.engine.protocol.scheduler_output import SchedulerOutput
from launcher.engine.protocol.stats import EngineStats
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS, MemoryMonitor, MemoryStatus
from launcher.engine.scheduling.progress import progress_of, state_bytes
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.text.grammar.vocabulary import Vocabulary

FLUSH_SECONDS = 30

log = logging.getLogger("launcher")


class _ModelFailure(Exception):
    """Work on the device raised, and the scheduler's own state is intact."""


@contextmanager
def _on_device() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # MLX raises ValueError, RuntimeError and IndexError alike
        raise _ModelFailure(error) from error


@dataclass
class Engine:
    scheduler: Scheduler
    executor: Executor
    memory_monitor: MemoryMonitor
    overlap: bool
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.on_start: Callable[[list[int]], None] = lambda request_ids: None
        self._pending: Pending | None = None
        self._watch()

    @property
    def busy(self) -> bool:
        """Whether a step now would do work. Held requests need only a step now and then."""
        roster = self.scheduler.queue
        startable = any(each.held_since is None for each in roster.waiting)
        return bool(
            self._pending or roster.running or startable or self.scheduler.disk.holds_blocks
        )

    def on_progress(self, notify: Callable[[], None]) -> None:
        """Call `notify` now and then within a long step."""
        self.executor.runner.layerwise_eval.after_layer = notify

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Prepare for requests with a grammar."""
        self.scheduler.grammars.build_tables(vocabulary)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        self.scheduler.cancel(request_id)

    def step(self) -> list[EngineOutput]:
        """Run one step, and recover if the model fails in it.

        A fault in the scheduler is raised instead, so that the process restarts: its counts of
        blocks can no longer be trusted.
        """
        self._poll_memory_if_due()
        try:
            outputs = self._step()
        except _ModelFailure as error:
            log.exception("A step failed")
            self.executor.counts["failed_steps"] += 1
            self._pending, outputs = None, []
            self.executor.reset()
            self.scheduler.recover(f"The model failed on this request: {error}")
        return outputs + self.scheduler.take_failures()

    def flush(self, after_step: Callable[[], None] = lambda: None) -> None:
        """Finish writing the prompt cache to disk. No request may be left."""
        disk, deadline = self.scheduler.disk, self.clock() + FLUSH_SECONDS
        disk.offer_dropped()
        while disk.storage and self.busy and self.clock() < deadline:
            self.step()
            after_step()
        if disk.holds_blocks:
            log.warning("Gave up writing the prompt cache to disk after %d s.", FLUSH_SECONDS)

    def _step(self) -> list[EngineOutput]:
        """Decisions are made only while nothing is in flight."""
        previous, self._pending = self._pending, None
        disk = self.scheduler.disk
        self.scheduler.can_continue_decode &= not disk.due
        step = self.scheduler.schedule_next_decode()
        if step is None and previous is None:
            with _on_device():
                disk.exchange()
            step = self._schedule()
            if not step.scheduled_seqs:
                disk.wait()
        if step is not None:
            with _on_device():
                self._pending = self.executor.run(step)
        if previous is None and not (self.overlap and self.scheduler.can_continue_decode):
            previous, self._pending = self._pending, None
        if previous is None:
            return []
        with _on_device():
            results = previous()
        return self.scheduler.update_from_output(results, self.clock())

    def _schedule(self) -> SchedulerOutput:
        step = self.scheduler.schedule(self.clock())
        if self.scheduler.started:
            self.on_start(self.scheduler.started)
        if not step.scheduled_seqs:
            self.scheduler.wait_for_masks()
        return step

    def _poll_memory_if_due(self) -> None:
        if self.clock() >= self._next_watch:
            self._watch()

    def _watch(self) -> None:
        allocator = self.executor.allocator
        self._verdict = self._read_memory_status()
        wanted = (
            self.scheduler.committed_bytes
            if self._pending
            else self.scheduler.capacity.available_bytes
        )
        if self._verdict.ceiling_bytes < wanted:
            sync_device()
            self._verdict = self._read_memory_status()
        if self._verdict.emergency:
            self.scheduler.drop_prompt_cache()
            allocator.clear("emergency")
        self.scheduler.set_ceiling(self._verdict.ceiling_bytes, self._verdict.solo_ceiling_bytes)
        self._next_watch = self.clock() + POLL_SECONDS

    def _read_memory_status(self) -> MemoryStatus:
        return self.executor.allocator.judge(self.memory_monitor)

    def stats(self) -> EngineStats:
        scheduler, allocator = self.scheduler, self.executor.allocator
        roster = scheduler.queue
        return EngineStats(
            *allocator.counters(),
            footprint_bytes=self._verdict.footprint_bytes,
            reserved_bytes=scheduler.reserved_bytes,
            prompt_cache_bytes=scheduler.prompt_cache.bytes,
            running=sum(not each.is_finished for each in roster.running),
            waiting=len(roster.waiting),
            held=frozenset(e.request.id for e in roster.waiting if e.held_since is not None),
            accepting=scheduler.accepting,
            counts=roster.counts + self.executor.counts,
            clears=Counter(allocator.clears),
            progress=progress_of(roster, self.clock()),
            state_bytes=state_bytes(roster.running, scheduler.capacity.costs.model_spec),
            transfer_bytes=scheduler.disk.transfer_bytes,
            padding_bytes=scheduler.padding.bytes,
        )
