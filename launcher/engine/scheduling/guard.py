"""Watching a machine that other programs share. Each reading stands alone, so nothing latches."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.hardware.gauge import Reading
from launcher.planning.plan import Plan

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Verdict:
    footprint_bytes: int
    overhead_bytes: int | None  # what is not MLX's buffers; None where the driver does not say
    available_bytes: int | None
    ceiling_bytes: int  # what requests and caches may hold now
    emergency: bool


class Guard:
    def __init__(self, plan: Plan, read: Callable[[], Reading]) -> None:
        self._plan, self._read = plan, read
        self._estimate_bytes = plan.fit.overhead_bytes

    def check(self, mlx_bytes: int, weights_bytes: int) -> Verdict:
        """`mlx_bytes` is active plus cached, which is all that the engine can give back."""
        reading, budget = self._read(), self._plan.budget
        footprint = reading.footprint_bytes or mlx_bytes + self._estimate_bytes
        slack = self._plan.hardware.backend.slack_bytes if reading.footprint_bytes else 0
        overhead = max(footprint - mlx_bytes, 0) + slack
        ceiling = budget.bytes - overhead - weights_bytes
        if reading.available_bytes is not None:
            spare = reading.available_bytes - self._plan.settings.memory.host_reserve
            ceiling = min(ceiling, mlx_bytes - weights_bytes + spare)
        emergency = footprint > budget.emergency_bytes
        measured = overhead if reading.footprint_bytes else None
        return Verdict(footprint, measured, reading.available_bytes, ceiling, emergency)
