"""Set MLX's memory limits, and clear its buffer cache."""

import logging
import os
from collections import Counter
from dataclasses import replace
from functools import partial

import mlx.core as mx

from launcher.engine.protocol.config import EngineConfig
from launcher.engine.scheduling.memory_monitor import MemoryMonitor, MemoryStatus
from launcher.engine.scheduling.read_ahead import ReadAhead
from launcher.settings.sizes import format_size

log = logging.getLogger("launcher")


class Allocator:
    """The engine's one interface to MLX's allocator. Creating it applies the config's limits."""

    def __init__(self, config: EngineConfig) -> None:
        settings = config.settings
        self.clears: Counter[str] = Counter()  # clears of the buffer cache, by cause
        self.weights_bytes = 0  # as measured at start-up
        self._clear_interval = settings.allocator.clear_interval
        self._num_steps = 0
        is_slow = config.hardware.backend.has_slow_gauge
        self._read_ahead = ReadAhead(_held_bytes) if is_slow else None
        self._buffer_bytes = settings.allocator.cache_limit or 0
        # A limit that the planner derived is the budget, and so follows a loan.
        is_derived = not config.resolved.set_by_user("memory.wired_limit")
        self._derived_wired_bytes = settings.memory.wired_limit if is_derived else None
        if "MLX_DISABLE_COMPILE" in config.mlx_environ:
            mx.disable_compile()  # for a process that imported MLX before it had a config
        mx.set_memory_limit(config.budget.bytes)
        mx.set_cache_limit(self._buffer_bytes)
        # Each of MLX's setters returns the previous value, which is the only way to read one back.
        self.applied = {"allocator.cache_limit": mx.set_cache_limit(self._buffer_bytes)}
        if wired_bytes := settings.memory.wired_limit:
            mx.set_wired_limit(wired_bytes)
            self.applied["memory.wired_limit"] = mx.set_wired_limit(wired_bytes)
        self.applied["allocator.clear_interval"] = self._clear_interval
        self.environment = {name: os.environ[name] for name in config.mlx_environ}
        log.info(
            "MLX limits: memory %s, cache %s, wired %s, cache cleared %s; %s",
            format_size(config.budget.bytes),
            format_size(self._buffer_bytes),
            format_size(wired_bytes) if wired_bytes else "none",
            f"every {self._clear_interval} steps" if self._clear_interval else "never",
            " ".join(f"{name}={value}" for name, value in self.environment.items()),
        )

    def set_step_limits(self, buffer_bytes: int, active_bytes: int) -> None:
        """Limit the buffer cache, and the active memory beyond the weights, for one step.

        MLX's memory limit is no cap. Above it, MLX waits for queued work before it allocates more,
        and that keeps activations within their reservation.
        """
        mx.set_memory_limit(self.weights_bytes + active_bytes)
        mx.set_cache_limit(buffer_bytes)
        shrank = buffer_bytes < self._buffer_bytes
        self._buffer_bytes = buffer_bytes
        if mx.get_cache_memory() > buffer_bytes and (shrank or not buffer_bytes):
            self.clear("memory")

    def set_loan(self, loan_bytes: int) -> None:
        """Wire borrowed memory too. Otherwise the cache in it would leave new buffers unwired."""
        if self._derived_wired_bytes:
            mx.synchronize()
            mx.set_wired_limit(self._derived_wired_bytes + loan_bytes)

    def count_step(self) -> None:
        """Count a step, and clear the buffer cache every allocator.clear_interval steps."""
        self._num_steps += 1
        if self._clear_interval and self._num_steps % self._clear_interval == 0:
            self.clear("interval")

    def clear(self, cause: str) -> None:
        mx.synchronize()  # Metal's command buffers do not keep the buffers that they use alive
        mx.clear_cache()
        self.clears[cause] += 1

    def check_memory(self, monitor: MemoryMonitor) -> MemoryStatus:
        """Return the machine's memory status, given what MLX holds now."""
        mlx_bytes = _held_bytes()
        if self._read_ahead:
            monitor = replace(monitor, read=partial(self._read_ahead.take, monitor.read, mlx_bytes))
        return monitor.check(mlx_bytes, self.weights_bytes)

    @staticmethod
    def mlx_counters() -> tuple[int, int, int]:
        """Return MLX's active, cached and peak bytes."""
        return mx.get_active_memory(), mx.get_cache_memory(), mx.get_peak_memory()


def _held_bytes() -> int:
    return mx.get_active_memory() + mx.get_cache_memory()
