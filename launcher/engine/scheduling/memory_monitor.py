"""Watching a machine that other programs share. Each reading stands alone, so nothing latches."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.engine.protocol.config import EngineConfig
from launcher.hardware.gauge import Reading
from launcher.planning.budget import Budget

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class MemoryStatus:
    footprint_bytes: int
    overhead_bytes: int | None  # what is not MLX's buffers; None where the driver does not say
    available_bytes: int | None
    ceiling_bytes: int  # what requests and caches may hold now
    emergency: bool
    solo_ceiling_bytes: int  # what a request may hold if it runs alone; at least `ceiling_bytes`


@dataclass(frozen=True)
class MemoryMonitor:
    read: Callable[[], Reading]
    budget: Budget
    host_reserve_bytes: int
    estimated_overhead_bytes: int
    slack_bytes: int

    @classmethod
    def of(cls, config: EngineConfig, read: Callable[[], Reading]) -> "MemoryMonitor":
        reserve = config.settings.memory.host_reserve
        slack = config.hardware.backend.slack_bytes
        return cls(read, config.budget, reserve, config.estimate.overhead_bytes, slack)

    def check(self, mlx_bytes: int, weights_bytes: int) -> MemoryStatus:
        """`mlx_bytes` is active plus cached, which is all that the engine can give back."""
        reading = self.read()
        footprint = reading.footprint_bytes or mlx_bytes + self.estimated_overhead_bytes
        slack = self.slack_bytes if reading.footprint_bytes else 0
        overhead = max(footprint - mlx_bytes, 0) + slack
        within_budget = self.budget.bytes - overhead - weights_bytes
        ceiling = within_budget
        if reading.available_bytes is not None:
            spare = reading.available_bytes - self.host_reserve_bytes
            ceiling = min(ceiling, mlx_bytes - weights_bytes + spare)
        # Our own wired weights can keep macOS at "warning", so waiting for it to pass may never
        # end. The kernel still makes room at that level, by compressing other programs.
        solo_ceiling = within_budget if reading.pressure == "warning" else ceiling
        emergency = footprint > self.budget.emergency_bytes
        measured = overhead if reading.footprint_bytes else None
        return MemoryStatus(
            footprint, measured, reading.available_bytes, ceiling, emergency, solo_ceiling
        )
