"""The control messages that ranks exchange. Tensors travel separately, through MLX.

A message is its class's name and then JSON, which is validated against that class. The names are
read before the ranks compare versions, so renaming a class breaks the report of a version mismatch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args

from pydantic import Field, TypeAdapter

from launcher.engine.protocol.scheduler_output import (
    BlockChanges,
    BlockCopy,
    BlockTable,
    ScheduledSeq,
    SchedulerOutput,
)
from launcher.memory.model_spec import KVCacheGroup

Hex = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Table = list[tuple[KVCacheGroup, tuple[int, ...]]]  # a `BlockTable` in a form that JSON takes


@dataclass(frozen=True)
class Challenge:
    """Rank 0's first message to a peer that connects."""

    nonce: Hex


@dataclass(frozen=True)
class Claim:
    """The peer's reply: its rank, its own nonce, and proof that it has the key."""

    rank: int
    nonce: Hex
    proof: Hex


@dataclass(frozen=True)
class Answer:
    """Rank 0's proof that it has the key."""

    proof: Hex | None  # None if the claim's proof was wrong


@dataclass(frozen=True)
class Terms:
    """The sender's config fingerprint: all the values that the ranks must agree on."""

    values: dict[str, str]


@dataclass(frozen=True)
class Open:
    """Every rank has joined, so MLX's group may be opened."""

    port: int  # rank 0's port for tensors


@dataclass(frozen=True)
class Beat:
    """A heartbeat: the sender is alive."""


@dataclass(frozen=True)
class Failed:
    """The sender has failed, and is about to exit."""

    message: str


@dataclass(frozen=True)
class Measure:
    """Asks a worker to drop all state, and to reply with `Measured`."""


@dataclass(frozen=True)
class Measured:
    """A worker's measured capacity."""

    available_bytes: int  # of its `Capacity`
    costs: dict[str, int]  # the integer fields of its `Costs`
    warnings: tuple[str, ...]
    stores: list[str]  # the class name of each KV store


@dataclass(frozen=True)
class Ceiling:
    """The memory that a worker's machine can give to requests and caches now."""

    ceiling_bytes: int
    emergency: bool
    solo_ceiling_bytes: int = 0  # for a request that runs alone, which may get more


@dataclass(frozen=True)
class Prepare:
    """A step's block changes and memory limits. Its sequences follow in `RunPass` messages."""

    freed: list[int]
    grown: list[Table]
    copies: list[BlockCopy]
    padding: list[tuple[KVCacheGroup, int]]
    commits: list[tuple[int, int]]
    freed_nan: bool
    limits: tuple[int, int, int]  # buffer_bytes, active_bytes and working_bytes

    @classmethod
    def of(cls, scheduler_output: SchedulerOutput, scale: float) -> "Prepare":
        """Build the message for a worker, each of whose bytes the scheduler counts as `scale`."""
        blocks = scheduler_output.blocks
        return cls(
            freed=list(blocks.freed),
            grown=[_table(block_table) for block_table in blocks.grown],
            copies=list(blocks.copies),
            padding=list(blocks.padding.items()),
            commits=list(blocks.commits.items()),
            freed_nan=blocks.freed_nan,
            limits=(
                int(scheduler_output.buffer_bytes / scale),
                int(scheduler_output.active_bytes / scale),
                int(scheduler_output.working_bytes / scale),
            ),
        )

    def to_scheduler_output(self, max_buffer_bytes: int) -> SchedulerOutput:
        """Rebuild the step on a worker. `max_buffer_bytes` is its own allocator.cache_limit."""
        buffer_bytes, active_bytes, working_bytes = self.limits
        grown: list[BlockTable] = [dict(table) for table in self.grown]
        return SchedulerOutput(
            blocks=BlockChanges(
                self.freed,
                grown,
                self.copies,
                dict(self.padding),
                dict(self.commits),
                self.freed_nan,
            ),
            buffer_bytes=min(buffer_bytes, max_buffer_bytes),
            active_bytes=active_bytes,
            working_bytes=working_bytes,
        )


class Row(NamedTuple):
    """A `ScheduledSeq` without its token ids."""

    num_tokens: int  # not counting draft tokens
    num_draft_tokens: int
    position: int
    table: Table


@dataclass(frozen=True)
class RunPass:
    """One forward pass, without its input tokens.

    The tokens follow in a `Feed`, so a worker can set the pass up while they are being sampled.
    """

    rows: list[Row]
    wants_logits: bool

    @classmethod
    def of(cls, scheduled_seqs: Sequence[ScheduledSeq]) -> "RunPass":
        rows = [
            Row(len(seq.tokens), seq.num_draft_tokens, seq.position, _table(seq.block_table))
            for seq in scheduled_seqs
        ]
        return cls(rows, scheduled_seqs[0].wants_logits)

    def to_scheduled_seqs(self) -> list[ScheduledSeq]:
        """Rebuild the sequences on a worker, with zeros in place of their tokens."""
        return [
            ScheduledSeq(
                [0] * row.num_tokens,
                row.position,
                dict(row.table),
                self.wants_logits,
                num_draft_tokens=row.num_draft_tokens,
            )
            for row in self.rows
        ]


@dataclass(frozen=True)
class Feed:
    """A pass's input tokens. No other content of a request leaves rank 0."""

    tokens: list[int]


Message = (
    (Challenge | Claim | Answer | Terms | Open)
    | (Beat | Failed | Ceiling)
    | (Measure | Measured | Prepare | RunPass | Feed)
)
_KINDS = {kind.__name__.encode(): kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    name = type(message).__name__.encode()
    return b"%s %s" % (name, _adapter(name).dump_json(message))


def decode(data: bytes) -> Message:
    """Parse and validate a message. Raise ValueError if it is malformed."""
    name, _, body = data.partition(b" ")
    if name not in _KINDS:
        raise ValueError("it is no message of ours")
    return _adapter(name).validate_json(body)


@cache
def _adapter(name: bytes) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[name])


def _table(table: BlockTable) -> Table:
    return list(table.items())
