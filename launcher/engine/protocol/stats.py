"""What an engine reports about itself."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from launcher.engine.protocol.capacity import Capacity
from launcher.memory.model_spec import CacheKind

# What keeps a request from starting, as the engine sees it.
Wait = Literal["row", "memory", "other_programs", "prefix", "disk"]


class Progress(NamedTuple):
    state: str  # waiting, reading, answering or paused
    waits_for: Wait | None = None
    cached_tokens: int = 0
    read_tokens: int = 0  # of its prompt, with the cached ones
    answer_tokens: int = 0
    tokens_per_second: float | None = None  # since it began to read, or to answer


@dataclass(frozen=True)
class EngineStats:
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
    progress: dict[int, Progress] = field(default_factory=dict)  # by request
    state_bytes: Counter[CacheKind] = field(default_factory=Counter)  # of the running requests
    transfer_bytes: int = 0  # on their way to or from the disk
    padding_bytes: int = 0  # that the stores are allowed


@dataclass(frozen=True)
class EngineInfo:
    """What a started engine really runs with."""

    capacity: Capacity
    settings: dict[str, object]
    environment: dict[str, str]
    measured: dict[str, int]  # by the name of a ledger line
    warnings: tuple[str, ...] = ()  # of fast paths that were turned off
