"""What an engine reports about itself."""

from collections import Counter
from dataclasses import dataclass, field

from launcher.engine.protocol.capacity import Room


@dataclass(frozen=True)
class Stats:
    active_bytes: int = 0
    cached_bytes: int = 0
    peak_bytes: int = 0
    footprint_bytes: int = 0
    reserved_bytes: int = 0
    prompt_cache_bytes: int = 0
    running: int = 0
    waiting: int = 0
    held: frozenset[int] = frozenset()  # requests that wait for other programs to free memory
    accepting: bool = True  # False while other programs leave no room for the smallest request
    counts: Counter[str] = field(default_factory=Counter)
    clears: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Readback:
    """What a started engine really runs with."""

    room: Room
    settings: dict[str, object]
    environment: dict[str, str]
    measured: dict[str, int]  # by the name of a ledger line
    warnings: tuple[str, ...] = ()  # of fast paths that were turned off
