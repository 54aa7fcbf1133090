"""Compute the budget: the one number that bounds the engine's memory.

The *pool* is the part of the device's memory that MLX can use. The *host reserve* is left to the OS
and other programs. Past the *emergency threshold*, the engine clears all of its caches.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

from launcher.errors import Problem, SettingsError
from launcher.hardware.machine import Hardware
from launcher.settings.merge import ResolvedSettings
from launcher.settings.sizes import GIB, format_size

# The emergency threshold is the budget's fraction plus the margin, but no more than the cap.
EMERGENCY_MARGIN = Fraction("0.05")
EMERGENCY_CAP = Fraction("0.99")
# Even an idle machine's system takes some of a default budget. With less than this share of it
# available, other programs are in the way.
IDLE_SHARE = Fraction(2, 3)


@dataclass(frozen=True)
class Budget:
    """A memory budget, its emergency threshold, and where the budget came from."""

    bytes: int
    emergency_bytes: int
    arithmetic: str  # how `bytes` was computed, for display
    source: str  # the setting that it came from, as errors cite it

    def __str__(self) -> str:
        return f"{format_size(self.bytes)} ({self.bytes:,} bytes), from {self.source}"

    def share(self, share_bytes: int) -> "Budget":
        """Return the budget of one of several engines, which gets `share_bytes` of this one."""
        description = f"this model's share of {format_size(self.bytes)}"
        emergency_bytes = self.emergency_bytes * share_bytes // max(self.bytes, 1)
        return Budget(
            share_bytes, emergency_bytes, description, f"{description}, which is from {self.source}"
        )


def make_budget(
    resolved: ResolvedSettings, hardware: Hardware
) -> tuple[ResolvedSettings, Budget, list[str]]:
    """Compute the budget from the settings. Return the updated settings, the budget and warnings.

    A budget from a profile or a default is lowered to leave the host reserve free. One that the
    user set is never lowered, and is refused if it exceeds the pool.
    """
    pool = hardware.pool_bytes
    if not resolved.set_by_user("memory.host_reserve"):
        reserve = min(resolved["memory.host_reserve"].value, pool // 4)
        resolved = resolved.derive("memory.host_reserve", reserve, "at most a quarter of the pool")
    memory = resolved.settings.memory
    if memory.host_reserve >= pool:
        message = f"{format_size(memory.host_reserve)} is all of the {format_size(pool)} pool."
        where = resolved["memory.host_reserve"].where
        raise SettingsError(Problem(where, "memory.host_reserve", f"{message} Lower it."))

    if memory.budget_gib is not None:
        key = "memory.budget_gib"
        size = math.ceil(Fraction(memory.budget_gib) * GIB)
        arithmetic = f"{memory.budget_gib:g} x 2^30 bytes"
    else:
        key = "memory.utilization"
        size = int(Fraction(str(memory.utilization)) * pool)
        arithmetic = f"{memory.utilization:g} x {format_size(pool)}"
    source = resolved.name(key)
    warnings = []

    if resolved.set_by_user(key) and size > pool:
        message = (
            f"{memory.budget_gib:g} GiB is more than the pool, {format_size(pool)} "
            f"({hardware.pool_basis}). Use {math.floor(pool / GIB * 100) / 100:g} or less."
        )
        raise SettingsError(Problem(resolved[key].where, key, message))
    if not resolved.set_by_user(key) and size > pool - memory.host_reserve:
        size = pool - memory.host_reserve
        arithmetic = f"{format_size(pool)} pool - {format_size(memory.host_reserve)} host reserve"
        resolved = resolved.derive("memory.budget_gib", size / GIB, f"lowered to the {arithmetic}")
        source += ", lowered to the pool less the host reserve"

    available = hardware.available_bytes
    expected_bytes = size if resolved.set_by_user(key) else size * IDLE_SHARE
    if available is not None and expected_bytes > available - memory.host_reserve:
        warnings.append(
            f"The budget, {format_size(size)}, is more than the {format_size(available)} available "
            f"now less the {format_size(memory.host_reserve)} host reserve. The engine keeps the "
            "reserve, so it may use less than the budget."
        )
    emergency_fraction = min(Fraction(size, pool) + EMERGENCY_MARGIN, EMERGENCY_CAP)
    return (
        resolved,
        Budget(size, int(hardware.device_bytes * emergency_fraction), arithmetic, source),
        warnings,
    )
