"""The engine's step loop: schedule a batch, execute it, and give the output to the scheduler."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from launcher.engine.backends.registry import sync_device
from launcher.engine.core.executor import Executor, Pending
from launcher.engine.protocol.request import EngineOutput, Request
from launcher.engine.protocol.scheduler_output import SchedulerOutput
from launcher.engine.protocol.stats import EngineStats
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS, MemoryMonitor, MemoryStatus
from launcher.engine.scheduling.progress import progress_of, state_bytes
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.ipc.heap import trim_heap
from launcher.text.grammar.vocabulary import Vocabulary

FLUSH_SECONDS = 30  # the longest that `flush` keeps writing to disk

log = logging.getLogger("launcher")


class _ModelFailure(Exception):
    """Work on the device raised an error, and the scheduler's state is intact."""


@contextmanager
def _on_device() -> Iterator[None]:
    """Mark any error in the block as a model failure, which the engine can recover from."""
    try:
        yield
    except Exception as error:  # MLX raises ValueError, RuntimeError and IndexError alike
        raise _ModelFailure(error) from error


@dataclass
class Engine:
    """Serves requests for one model. Call `add` for each request, and `step` in a loop."""

    scheduler: Scheduler
    executor: Executor
    memory_monitor: MemoryMonitor
    overlap: bool  # launch the next decode step before the previous step's tokens are read
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        # Called with the ids of newly admitted requests, before the model runs on them.
        self.on_start: Callable[[list[int]], None] = lambda request_ids: None
        self.loan_bytes = 0  # what the prompt cache may hold beyond the budget, after the next step
        self._pending: Pending | None = None  # the step in flight
        self._poll_memory()

    @property
    def busy(self) -> bool:
        """Whether a step now would do work.

        Requests that are held for lack of memory do not count: an occasional step will do for them.
        """
        queue = self.scheduler.queue
        startable = any(seq.held_since is None for seq in queue.waiting)
        return bool(self._pending or queue.running or startable or self.scheduler.disk.holds_blocks)

    def on_progress(self, notify: Callable[[], None]) -> None:
        """Call `notify` between layers, so that a long step can show that it is alive."""
        self.executor.runner.layerwise_eval.after_layer = notify

    def use_vocabulary(self, vocabulary: Vocabulary, lazily: bool = False) -> None:
        """Build the token tables that requests with a grammar or a thinking budget need."""
        self.scheduler.vocabulary = vocabulary
        self.scheduler.grammars.build_tables(vocabulary, lazily)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        self.scheduler.cancel(request_id)

    def step(self) -> list[EngineOutput]:
        """Run one step, and recover if the model fails in it.

        A fault in the scheduler is raised instead, so that the process restarts: the scheduler's
        block reference counts can no longer be trusted.
        """
        self._poll_memory_if_due()
        if self.loan_bytes != self.memory_monitor.loan_bytes:
            return self._step_with_new_loan()
        return self._step_or_recover()

    def _step_with_new_loan(self) -> list[EngineOutput]:
        """Apply `loan_bytes`. If it has fallen, step until the memory is back with the system.

        Evicted blocks may leave gaps in a driver's pool, so the footprint decides whether the
        eviction was enough. If not, the whole prompt cache goes.
        """
        is_repayment = self.loan_bytes < self.memory_monitor.loan_bytes
        allowed_bytes = self.memory_monitor.budget.bytes + self.loan_bytes
        self.scheduler.set_loan(self.loan_bytes)
        outputs = self._step_and_release() if is_repayment else []
        if is_repayment and self._read_memory_status().footprint_bytes > allowed_bytes:
            self.scheduler.drop_prompt_cache()
            outputs += self._step_and_release()
        self.memory_monitor = replace(self.memory_monitor, loan_bytes=self.loan_bytes)
        self.executor.allocator.set_loan(self.loan_bytes)
        self._poll_memory()
        return outputs

    def _step_and_release(self) -> list[EngineOutput]:
        """Run a newly scheduled step, which frees evicted blocks, and release the freed memory."""
        outputs = self._step_or_recover() if self._pending else []
        outputs += self._step_or_recover()
        self.executor.allocator.clear("memory")
        sync_device()
        trim_heap()
        return outputs

    def _step_or_recover(self) -> list[EngineOutput]:
        try:
            outputs = self._step()
        except _ModelFailure as error:
            log.exception("A step failed")
            self.executor.counts["failed_steps"] += 1
            self._pending = None
            outputs = []
            self.executor.reset()
            self.scheduler.recover(f"The model failed on this request: {error}")
        return outputs + self.scheduler.take_failures()

    def flush(self, after_step: Callable[[], None] = lambda: None) -> None:
        """Finish writing the prompt cache to disk. No request may be running or waiting."""
        disk = self.scheduler.disk
        deadline = self.clock() + FLUSH_SECONDS
        disk.offer_dropped()
        while disk.storage and self.busy and self.clock() < deadline:
            self.step()
            after_step()
        if disk.holds_blocks:
            log.warning("Gave up writing the prompt cache to disk after %d s.", FLUSH_SECONDS)

    def _step(self) -> list[EngineOutput]:
        """Launch a step, and return the outputs of that step or, with overlap, of the previous one.

        While a step is in flight, the same batch may only decode its next token. Every other
        scheduling decision waits until nothing is in flight.
        """
        previous = self._pending
        self._pending = None
        disk = self.scheduler.disk
        if disk.due:  # disk transfers happen only while nothing is in flight
            self.scheduler.can_continue_decode = False
        scheduler_output = self.scheduler.schedule_next_decode()
        if scheduler_output is None and previous is None:
            with _on_device():
                disk.exchange()
            scheduler_output = self._schedule()
            if not scheduler_output.scheduled_seqs:
                disk.wait()
        if scheduler_output is not None:
            self._launch_step(scheduler_output)
        if previous is None and not (self.overlap and self.scheduler.can_overlap):
            # No overlap: wait for the step that was just launched.
            previous = self._pending
            self._pending = None
        if previous is None:
            return []
        with _on_device():
            runner_output = previous()
        return self.scheduler.update_from_output(runner_output, self.clock())

    def _launch_step(self, scheduler_output: SchedulerOutput) -> None:
        """Launch a step. That waits for its prefill chunks, so it also measures their speed."""
        began = self.clock()
        with _on_device():
            self._pending = self.executor.run(scheduler_output)
        if self.scheduler.disk.storage:
            chunks = [
                range(seq.position, seq.position + seq.length)
                for seq in scheduler_output.scheduled_seqs
                if not seq.wants_logits
            ]
            self.scheduler.disk.rates.note_prefill(chunks, self.clock() - began)

    def _schedule(self) -> SchedulerOutput:
        scheduler_output = self.scheduler.schedule(self.clock())
        if self.scheduler.started:
            self.on_start(self.scheduler.started)
        if not scheduler_output.scheduled_seqs:
            self.scheduler.masks.wait()
        return scheduler_output

    def _poll_memory_if_due(self) -> None:
        if self.clock() >= self._next_poll_time:
            self._poll_memory()

    def _poll_memory(self) -> None:
        """Read the machine's memory, and give the scheduler its new ceiling."""
        self._memory_status = self._read_memory_status()
        # Freed memory may still be charged to this process, so a low ceiling is read again after a
        # sync. A sync would stall a step in flight, so then only the committed memory has to fit.
        if self._pending:
            needed_bytes = self.scheduler.committed_bytes
        else:
            needed_bytes = self.scheduler.capacity.available_bytes
        if self._memory_status.ceiling_bytes < needed_bytes:
            sync_device()
            self._memory_status = self._read_memory_status()
        if self._memory_status.emergency:
            self.scheduler.drop_prompt_cache()
            self.executor.allocator.clear("emergency")
        self.scheduler.set_ceiling(
            self._memory_status.ceiling_bytes, self._memory_status.solo_ceiling_bytes
        )
        self._next_poll_time = self.clock() + POLL_SECONDS

    def _read_memory_status(self) -> MemoryStatus:
        return self.executor.allocator.check_memory(self.memory_monitor)

    def stats(self) -> EngineStats:
        """Return a snapshot of the memory use, the queue and the counters."""
        scheduler = self.scheduler
        allocator = self.executor.allocator
        queue = scheduler.queue
        return EngineStats(
            *allocator.mlx_counters(),
            footprint_bytes=self._memory_status.footprint_bytes,
            reserved_bytes=scheduler.reserved_bytes,
            prompt_cache_bytes=scheduler.prompt_cache.bytes,
            running=sum(not seq.is_finished for seq in queue.running),
            waiting=len(queue.waiting),
            held=frozenset(seq.request.id for seq in queue.waiting if seq.held_since is not None),
            accepting=scheduler.accepting,
            counts=queue.counts + self.executor.counts,
            clears=Counter(allocator.clears),
            progress=progress_of(queue, self.clock()),
            state_bytes=state_bytes(queue.running, scheduler.capacity.costs.model_spec),
            transfer_bytes=scheduler.disk.transfer_bytes,
            padding_bytes=scheduler.padding.bytes,
        )
