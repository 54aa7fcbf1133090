"""What every generating engine has: a scheduler, an executor, and a watch on the machine's memory.

A step schedules a batch, executes it, and gives the output to the scheduler. `LocalEngine` does
that on one machine, and `DriverEngine` for a cluster.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from launcher.engine.backends.registry import sync_device
from launcher.engine.core.executor import Executor
from launcher.engine.protocol.request import EngineOutput, Request
from launcher.engine.protocol.scheduler_output import SchedulerOutput
from launcher.engine.protocol.stats import EngineStats
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS, MemoryMonitor, MemoryStatus
from launcher.engine.scheduling.progress import progress_of, state_bytes
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.text.grammar.vocabulary import Vocabulary

FLUSH_SECONDS = 30  # the longest that `flush` keeps writing to disk

log = logging.getLogger("launcher")


@dataclass
class Engine(ABC):
    """Serves requests for one model. Call `add` for each request, and `step` in a loop."""

    scheduler: Scheduler
    executor: Executor
    memory_monitor: MemoryMonitor
    clock: Callable[[], float] = field(default=time.monotonic, kw_only=True)

    def __post_init__(self) -> None:
        # Called with the ids of newly admitted requests, before the model runs on them.
        self.on_start: Callable[[list[int]], None] = lambda request_ids: None
        self.loan_bytes = 0  # what the prompt cache may hold beyond the budget, after the next step
        self._poll_memory()

    @abstractmethod
    def step(self) -> list[EngineOutput]:
        """Run one step, and return the outputs that are ready."""

    @property
    @abstractmethod
    def has_step_in_flight(self) -> bool:
        """Whether some work has been launched and its output has not been read."""

    @property
    def busy(self) -> bool:
        """Whether a step now would do work.

        Requests that are held for lack of memory do not count: an occasional step will do for them.
        """
        queue = self.scheduler.queue
        startable = any(seq.held_since is None for seq in queue.waiting)
        has_requests = bool(queue.running) or startable
        return self.has_step_in_flight or has_requests or self.scheduler.disk.holds_blocks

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

    def _schedule(self) -> SchedulerOutput:
        scheduler_output = self.scheduler.schedule(self.clock())
        if self.scheduler.started:
            self.on_start(self.scheduler.started)
        if not scheduler_output.scheduled_seqs:
            self.scheduler.masks.wait()
        return scheduler_output

    def _poll_memory_if_due(self, would_stall: bool = False) -> None:
        if self.clock() >= self._next_poll_time:
            self._poll_memory(would_stall)

    def _poll_memory(self, would_stall: bool = False) -> None:
        """Read the machine's memory, and give the scheduler its new ceiling.

        Freed memory may still be charged to this process, so a low ceiling is read again after a
        sync. If a sync `would_stall` a step in flight, only the committed memory has to fit.
        """
        self._memory_status = self.read_memory_status()
        if would_stall:
            needed_bytes = self.scheduler.committed_bytes
        else:
            needed_bytes = self.scheduler.capacity.available_bytes
        if self._memory_status.ceiling_bytes < needed_bytes:
            sync_device()
            self._memory_status = self.read_memory_status()
        if self._memory_status.emergency:
            self.scheduler.drop_prompt_cache()
            self.executor.allocator.clear("emergency")
        self.scheduler.set_ceiling(
            self._memory_status.ceiling_bytes, self._memory_status.solo_ceiling_bytes
        )
        self._next_poll_time = self.clock() + POLL_SECONDS

    def read_memory_status(self) -> MemoryStatus:
        """Return the footprint, and how much memory requests and caches may hold now."""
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
