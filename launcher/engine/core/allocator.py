"""The one place that sets MLX's limits and clears its buffer cache."""

import logging
import os
from collections import Counter

import mlx.core as mx

from launcher.engine.protocol.config import EngineConfig
from launcher.engine.scheduling.memory_monitor import MemoryMonitor, MemoryStatus
from launcher.settings.sizes import format_size

log = logging.getLogger("launcher")


class Allocator:
    def __init__(self, config: EngineConfig) -> None:
        settings = config.settings
        self.clears: Counter[str] = Counter()
        self.weights_bytes = 0
        self._interval = settings.allocator.clear_interval
        self._steps = 0
        self._buffer_bytes = settings.allocator.cache_limit or 0
        if "MLX_DISABLE_COMPILE" in config.mlx_environ:
            mx.disable_compile()  # for a process that imported MLX before it had a plan
        mx.set_memory_limit(config.budget.bytes)
        mx.set_cache_limit(self._buffer_bytes)
        # Each setter returns the value before, which is the only way to read one back.
        self.applied = {"allocator.cache_limit": mx.set_cache_limit(self._buffer_bytes)}
        if wired := settings.memory.wired_limit:
            mx.set_wired_limit(wired)
            self.applied["memory.wired_limit"] = mx.set_wired_limit(wired)
        self.applied["allocator.clear_interval"] = self._interval
        self.environment = {name: os.environ[name] for name in config.mlx_environ}
        log.info(
            "MLX limits: memory %s, cache %s, wired %s, cache cleared %s; %s",
            format_size(config.budget.bytes),
            format_size(self._buffer_bytes),
            format_size(wired) if wired else "none",
            f"every {self._interval} steps" if self._interval else "never",
            " ".join(f"{name}={value}" for name, value in self.environment.items()),
        )

    def allow(self, buffer_bytes: int, active_bytes: int) -> None:
        """Narrow the limits for one step.

        MLX's memory limit caps nothing, but above it MLX stops running ahead of the device, and
        that is what keeps activations within their reservation.
        """
        mx.set_memory_limit(self.weights_bytes + active_bytes)
        mx.set_cache_limit(buffer_bytes)
        shrank = buffer_bytes < self._buffer_bytes
        self._buffer_bytes = buffer_bytes
        if mx.get_cache_memory() > buffer_bytes and (shrank or not buffer_bytes):
            self.clear("memory")

    def count_step(self) -> None:
        self._steps += 1
        if self._interval and self._steps % self._interval == 0:
            self.clear("interval")

    def clear(self, cause: str) -> None:
        mx.synchronize()  # Metal's command buffers do not keep the buffers that they use alive
        mx.clear_cache()
        self.clears[cause] += 1

    def judge(self, guard: MemoryMonitor) -> MemoryStatus:
        active, cached, _ = self.counters()
        return guard.check(active + cached, self.weights_bytes)

    @staticmethod
    def counters() -> tuple[int, int, int]:
        """Active, cached and peak bytes."""
        return mx.get_active_memory(), mx.get_cache_memory(), mx.get_peak_memory()
