"""What the scheduler asks of the runner in one step. A state is named by an integer key."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.engine.protocol.request import Sampling


@dataclass(frozen=True)
class Open:
    """Make a state with room for `capacity` tokens: empty, or the first `length` of `source`."""

    key: int
    capacity: int
    source: int | None = None
    length: int = 0


@dataclass(frozen=True)
class Chunk:
    key: int
    tokens: Sequence[int]


@dataclass(frozen=True)
class Row:
    """A sequence that feeds its last token, and samples the next."""

    key: int
    capacity: int
    tokens: Sequence[int]
    prompt_length: int
    sampling: Sampling


@dataclass
class Batch:
    """Its parts are carried out in the order of the fields."""

    drop: list[int] = field(default_factory=list)
    buffer_bytes: int = 0  # what MLX's buffer cache may hold during this step
    active_bytes: int = 0  # above this, MLX must wait for queued work before it allocates more
    open: list[Open] = field(default_factory=list)
    prefill: list[Chunk] = field(default_factory=list)
    snapshots: list[Open] = field(default_factory=list)
    decode: list[Row] = field(default_factory=list)
    draft_tokens: int | None = None  # None: no speculation, and the draft's cache is freed
