"""The one number that bounds the engine."""

import math
from dataclasses import dataclass
from fractions import Fraction

from launcher.errors import Problem, SettingsError
from launcher.hardware.machine import Hardware
from launcher.settings.merge import ResolvedSettings
from launcher.settings.sizes import GIB, format_size

EMERGENCY_MARGIN, EMERGENCY_CAP = Fraction("0.05"), Fraction("0.99")


@dataclass(frozen=True)
class Budget:
    bytes: int
    emergency_bytes: int
    arithmetic: str
    source: str  # the setting that it came from, as errors cite it

    def __str__(self) -> str:
        return f"{format_size(self.bytes)} ({self.bytes:,} bytes), from {self.source}"

    def share(self, size: int) -> "Budget":
        """The part that one of several engines gets."""
        part = f"this model's share of {format_size(self.bytes)}"
        emergency = self.emergency_bytes * size // max(self.bytes, 1)
        return Budget(size, emergency, part, f"{part}, which is from {self.source}")


def make_budget(
    merged: ResolvedSettings, hardware: Hardware
) -> tuple[ResolvedSettings, Budget, list[str]]:
    pool = hardware.pool_bytes
    if not merged.set_by_user("memory.host_reserve"):
        reserve = min(merged["memory.host_reserve"].value, pool // 4)
        merged = merged.derive("memory.host_reserve", reserve, "at most a quarter of the pool")
    memory = merged.settings.memory
    if memory.host_reserve >= pool:
        message = f"{format_size(memory.host_reserve)} is all of the {format_size(pool)} pool."
        where = merged["memory.host_reserve"].where
        raise SettingsError(Problem(where, "memory.host_reserve", f"{message} Lower it."))

    if memory.budget_gib is not None:
        key, size = "memory.budget_gib", math.ceil(Fraction(memory.budget_gib) * GIB)
        arithmetic = f"{memory.budget_gib:g} x 2^30 bytes"
    else:
        key, size = "memory.utilization", int(Fraction(str(memory.utilization)) * pool)
        arithmetic = f"{memory.utilization:g} x {format_size(pool)}"
    source, warnings = merged.name(key), []

    if merged.set_by_user(key) and size > pool:
        message = (
            f"{memory.budget_gib:g} GiB is more than the pool, {format_size(pool)} "
            f"({hardware.pool_basis}). Use {math.floor(pool / GIB * 100) / 100:g} or less."
        )
        raise SettingsError(Problem(merged[key].where, key, message))
    if not merged.set_by_user(key) and size > pool - memory.host_reserve:
        size = pool - memory.host_reserve
        arithmetic = f"{format_size(pool)} pool - {format_size(memory.host_reserve)} host reserve"
        merged = merged.derive("memory.budget_gib", size / GIB, f"lowered to the {arithmetic}")
        warnings.append(
            f"The budget from {source} is lowered to {format_size(size)}: the {arithmetic}."
        )
        source += ", lowered to the pool less the host reserve"

    available = hardware.available_bytes
    if available is not None and size > available - memory.host_reserve:
        warnings.append(
            f"The budget, {format_size(size)}, is more than the {format_size(available)} available "
            f"now less the {format_size(memory.host_reserve)} host reserve. The engine keeps the "
            "reserve, so it may use less than the budget."
        )
    share = min(Fraction(size, pool) + EMERGENCY_MARGIN, EMERGENCY_CAP)
    return merged, Budget(size, int(hardware.device_bytes * share), arithmetic, source), warnings
