"""The loop of a rank above 0, which runs rank 0's commands and reports its own memory."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NoReturn

from launcher.engine.backends.registry import sync_device
from launcher.engine.core.capacity_profiler import CapacityProfiler
from launcher.engine.distributed import wire
from launcher.engine.distributed.control_channel import ControlChannel
from launcher.engine.distributed.parallel_runner import ParallelRunner
from launcher.engine.protocol.capacity import Capacity
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS


@dataclass
class RankWorker:
    """A rank without a scheduler. Rank 0 makes every decision."""

    channel: ControlChannel  # to rank 0
    parallel_runner: ParallelRunner
    profiler: CapacityProfiler
    warnings: tuple[str, ...]  # from start-up, for rank 0 to show
    on_ready: Callable[[Capacity], None]  # called once, after the first measurement
    on_alive: Callable[[], None]  # called often, also within a long pass

    def run(self) -> NoReturn:
        """Execute rank 0's messages in order, and poll this machine's memory between them."""
        executor = self.profiler.executor
        max_buffer_bytes = self.profiler.config.settings.allocator.cache_limit or 0
        executor.runner.layerwise_eval.after_layer = self.on_alive
        capacity = None
        last_poll_time = 0.0
        while True:
            message = self.channel.receive(POLL_SECONDS)
            match message:
                case wire.RunPass():
                    self.parallel_runner.run(message.to_scheduled_seqs(), self._receive_tokens)
                    executor.allocator.count_step()
                case wire.Prepare():
                    executor.prepare(message.to_scheduler_output(max_buffer_bytes))
                case wire.Measure():
                    is_first = capacity is None
                    capacity = self._measure()
                    if is_first:
                        self.on_ready(capacity)
            if capacity and time.monotonic() - last_poll_time >= POLL_SECONDS:
                last_poll_time = time.monotonic()
                self._poll_memory(capacity)
            self.on_alive()

    def _receive_tokens(self) -> list[int]:
        """Wait for the `Feed` that follows a `RunPass`."""
        while not isinstance(message := self.channel.receive(POLL_SECONDS), wire.Feed):
            self.on_alive()
        return message.tokens

    def _measure(self) -> Capacity:
        """Drop all state, measure this rank's capacity, and send it to rank 0."""
        self.profiler.executor.reset()
        capacity = self.profiler.determine_capacity()
        gc.freeze()
        int_fields = [field.name for field in fields(capacity.costs) if field.type is int]
        costs = {name: getattr(capacity.costs, name) for name in int_fields}
        store_types = self.parallel_runner.store_types
        self.channel.send(
            wire.Measured(capacity.available_bytes, costs, self.warnings, store_types)
        )
        return capacity

    def _poll_memory(self, capacity: Capacity) -> None:
        """Send rank 0 this machine's memory ceiling."""
        allocator = self.profiler.executor.allocator
        monitor = self.profiler.memory_monitor
        status = allocator.check_memory(monitor)
        if status.ceiling_bytes < capacity.available_bytes:
            sync_device()  # freed memory may still be charged to this process
            status = allocator.check_memory(monitor)
        if status.emergency:
            allocator.clear("emergency")
        self.channel.send(
            wire.Ceiling(status.ceiling_bytes, status.emergency, status.solo_ceiling_bytes)
        )
