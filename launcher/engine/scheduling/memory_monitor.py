"""Turning readings of the machine's memory into a ceiling for the scheduler.

The monitor keeps no state, so the ceiling rises again as soon as other programs free memory.
"""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.engine.protocol.config import EngineConfig
from launcher.hardware.gauge import Reading
from launcher.planning.budget import Budget

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class MemoryStatus:
    """The result of one poll."""

    footprint_bytes: int  # the engine's, as measured or else as estimated
    overhead_bytes: int | None  # the footprint outside MLX's buffers; None if it is not measured
    available_bytes: int | None  # what the machine has left
    ceiling_bytes: int  # what requests and caches may hold now
    emergency: bool  # the footprint is so high that all caches must be cleared
    solo_ceiling_bytes: int  # what a request may hold if it runs alone; at least `ceiling_bytes`


@dataclass(frozen=True)
class MemoryMonitor:
    """Keeps the engine within its budget, and `memory.host_reserve` free for other programs."""

    read: Callable[[], Reading]
    budget: Budget
    host_reserve_bytes: int
    estimated_overhead_bytes: int
    slack_bytes: int  # what the driver's pool may add to MLX's buffers between two readings
    loan_bytes: int = 0  # what a server of several models has lent, beyond the budget

    @classmethod
    def of(cls, config: EngineConfig, read: Callable[[], Reading]) -> "MemoryMonitor":
        reserve_bytes = config.settings.memory.host_reserve
        slack_bytes = config.hardware.backend.slack_bytes
        return cls(read, config.budget, reserve_bytes, config.estimate.overhead_bytes, slack_bytes)

    def check(self, mlx_bytes: int, weights_bytes: int) -> MemoryStatus:
        """Take a reading, and work out how much memory requests and caches may use now.

        `mlx_bytes` is MLX's active plus cached memory, which is all that the engine can give back.
        """
        reading = self.read()
        footprint_bytes = reading.footprint_bytes or mlx_bytes + self.estimated_overhead_bytes
        slack_bytes = self.slack_bytes if reading.footprint_bytes else 0
        overhead_bytes = max(footprint_bytes - mlx_bytes, 0) + slack_bytes
        within_budget_bytes = self.budget.bytes + self.loan_bytes - overhead_bytes - weights_bytes
        ceiling_bytes = within_budget_bytes
        if reading.available_bytes is not None:
            spare_bytes = reading.available_bytes - self.host_reserve_bytes
            ceiling_bytes = min(ceiling_bytes, mlx_bytes - weights_bytes + spare_bytes)
        # Our own wired weights can keep macOS at "warning", so waiting for it to pass may never
        # end. The kernel still makes room at that level, by compressing other programs.
        solo_ceiling_bytes = within_budget_bytes if reading.pressure == "warning" else ceiling_bytes
        emergency = footprint_bytes > self.budget.emergency_bytes + self.loan_bytes
        measured_overhead_bytes = overhead_bytes if reading.footprint_bytes else None
        return MemoryStatus(
            footprint_bytes,
            measured_overhead_bytes,
            reading.available_bytes,
            ceiling_bytes,
            emergency,
            solo_ceiling_bytes,
        )
