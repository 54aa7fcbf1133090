"""What an engine reports about itself."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from launcher.engine.protocol.capacity import Capacity
from launcher.memory.model_spec import CacheKind

# What a request waits for: a place in the batch ("row"), memory that other requests or other
# programs use, a shared prefix that another request is prefilling, or a restore from disk.
Wait = Literal["row", "memory", "other_programs", "prefix", "disk"]


class Progress(NamedTuple):
    """One request's progress, in the words of `/v1/status`."""

    state: str  # "waiting", "reading" (prefill), "answering" (decode) or "paused" (preempted)
    waits_for: Wait | None = None
    cached_tokens: int = 0
    read_tokens: int = 0  # prompt tokens prefilled so far, including the cached ones
    answer_tokens: int = 0
    tokens_per_second: float | None = None  # since its prefill or its decode began


@dataclass(frozen=True)
class EngineStats:
    """A snapshot of the engine's memory, queue and counters."""

    active_bytes: int = 0  # this and the next two are MLX's own counters
    cached_bytes: int = 0
    peak_bytes: int = 0
    footprint_bytes: int = 0
    reserved_bytes: int = 0  # for the running sequences
    prompt_cache_bytes: int = 0
    running: int = 0
    waiting: int = 0
    held: frozenset[int] = frozenset()  # requests that wait for other programs to free memory
    accepting: bool = True  # False while other programs leave no room for the smallest request
    counts: Counter[str] = field(default_factory=Counter)
    clears: Counter[str] = field(default_factory=Counter)  # of MLX's buffer cache, by cause
    progress: dict[int, Progress] = field(default_factory=dict)  # by request id
    # The KV and recurrent state of the running requests, by kind of cache.
    state_bytes: Counter[CacheKind] = field(default_factory=Counter)
    transfer_bytes: int = 0  # blocks on their way to or from the disk
    padding_bytes: int = 0  # empty blocks that are allowed, so that similar sequences batch


@dataclass(frozen=True)
class EngineInfo:
    """The capacity and settings that a started engine really has. The plan may differ."""

    capacity: Capacity
    settings: dict[str, object]
    environment: dict[str, str]
    measured: dict[str, int]  # bytes measured at start-up, by the name of their ledger line
    warnings: tuple[str, ...] = ()  # about fast paths that were turned off
    phase_seconds: dict[str, float] = field(default_factory=dict)  # of this engine's start
