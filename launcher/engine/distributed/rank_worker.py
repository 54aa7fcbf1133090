"""A rank above 0. It decides nothing: it carries out orders, and watches its own machine."""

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
    channel: ControlChannel
    part: ParallelRunner
    calibration: CapacityProfiler
    warnings: tuple[str, ...]
    on_ready: Callable[[Capacity], None]
    on_alive: Callable[[], None]

    def follow(self) -> NoReturn:
        executor, room, watched = self.calibration.executor, None, 0.0
        buffer_bytes = self.calibration.config.settings.allocator.cache_limit or 0
        executor.runner.layerwise_eval.after_layer = self.on_alive
        while True:
            match order := self.channel.receive(POLL_SECONDS):
                case wire.RunPass():
                    self.part.run(order.work(), self._tokens)
                    executor.allocator.count_step()
                case wire.Prepare():
                    executor.prepare(order.step(buffer_bytes))
                case wire.Measure():
                    is_first, room = not room, self._measure()
                    if is_first:
                        self.on_ready(room)
            if room and time.monotonic() - watched >= POLL_SECONDS:
                watched = time.monotonic()
                self._watch(room)
            self.on_alive()

    def _tokens(self) -> list[int]:
        while not isinstance(order := self.channel.receive(POLL_SECONDS), wire.Feed):
            self.on_alive()
        return order.tokens

    def _measure(self) -> Capacity:
        self.calibration.executor.reset()
        room = self.calibration.determine_capacity()
        gc.freeze()
        numbers = [each.name for each in fields(room.costs) if each.type is int]
        costs = {name: getattr(room.costs, name) for name in numbers}
        self.channel.send(
            wire.Measured(room.available_bytes, costs, self.warnings, self.part.stores)
        )
        return room

    def _watch(self, room: Capacity) -> None:
        allocator, guard = self.calibration.executor.allocator, self.calibration.memory_monitor
        if (verdict := allocator.judge(guard)).ceiling_bytes < room.available_bytes:
            sync_device()
            verdict = allocator.judge(guard)
        if verdict.emergency:
            allocator.clear("emergency")
        self.channel.send(
            wire.Ceiling(verdict.ceiling_bytes, verdict.emergency, verdict.solo_ceiling_bytes)
        )
