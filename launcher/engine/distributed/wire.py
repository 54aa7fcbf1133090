"""What ranks say to each other, beside the tensors. It is JSON, checked against these types."""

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
Table = list[tuple[KVCacheGroup, tuple[int, ...]]]


@dataclass(frozen=True)
class Challenge:
    nonce: Hex


@dataclass(frozen=True)
class Claim:
    rank: int
    nonce: Hex
    proof: Hex


@dataclass(frozen=True)
class Answer:
    proof: Hex | None  # None if the claim's was wrong


@dataclass(frozen=True)
class Terms:
    """All that the ranks must agree on."""

    values: dict[str, str]


@dataclass(frozen=True)
class Open:
    """Every rank has joined, so the links for tensors may open."""

    port: int  # rank 0's


@dataclass(frozen=True)
class Beat:
    """The sender is alive."""


@dataclass(frozen=True)
class Failed:
    message: str


@dataclass(frozen=True)
class Measure:
    """Drop all state, and answer with `Measured`."""


@dataclass(frozen=True)
class Measured:
    room_bytes: int
    costs: dict[str, int]  # the numbers of its `Costs`
    warnings: tuple[str, ...]
    stores: list[str]  # the kind that holds each layer's state


@dataclass(frozen=True)
class Ceiling:
    """What the sender's machine can give to requests and caches now."""

    ceiling_bytes: int
    emergency: bool
    solo_ceiling_bytes: int = 0  # to a request that runs alone, where that is more


@dataclass(frozen=True)
class Prepare:
    """A step without its work."""

    freed: list[int]
    grown: list[Table]
    copies: list[BlockCopy]
    padding: list[tuple[KVCacheGroup, int]]
    limits: tuple[int, int, int]

    @classmethod
    def of(cls, step: SchedulerOutput, scale: float) -> "Prepare":
        """For a node whose bytes the scheduler counts `scale` times."""
        blocks, counted = step.blocks, (step.buffer_bytes, step.active_bytes, step.working_bytes)
        buffers, active, working = (int(size / scale) for size in counted)
        grown, padding = list(map(_table, blocks.grown)), list(blocks.padding.items())
        return cls(
            list(blocks.freed), grown, list(blocks.copies), padding, (buffers, active, working)
        )

    def step(self, most_buffer_bytes: int) -> SchedulerOutput:
        buffers, active, working = self.limits
        return SchedulerOutput(
            blocks=BlockChanges(
                self.freed, list(map(dict, self.grown)), self.copies, dict(self.padding)
            ),
            buffer_bytes=min(buffers, most_buffer_bytes),
            active_bytes=active,
            working_bytes=working,
        )


class Row(NamedTuple):
    known: int  # how many of its tokens are not guesses
    guesses: int
    position: int
    table: Table


@dataclass(frozen=True)
class RunPass:
    """One pass. Its `Feed` is the next order, so a rank can get ready while tokens are sampled."""

    rows: list[Row]
    wants_logits: bool

    @classmethod
    def of(cls, work: Sequence[ScheduledSeq]) -> "RunPass":
        rows = [
            Row(len(w.tokens), w.num_draft_tokens, w.position, _table(w.block_table)) for w in work
        ]
        return cls(rows, work[0].wants_logits)

    def work(self) -> list[ScheduledSeq]:
        """With zeros in place of its tokens."""
        return [
            ScheduledSeq(
                [0] * known, position, dict(table), self.wants_logits, num_draft_tokens=guesses
            )
            for known, guesses, position, table in self.rows
        ]


@dataclass(frozen=True)
class Feed:
    """A pass's tokens. Nothing else of a request leaves rank 0."""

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
    """Raises ValueError."""
    name, _, body = data.partition(b" ")
    if name not in _KINDS:
        raise ValueError("it is no message of ours")
    return _adapter(name).validate_json(body)


@cache
def _adapter(name: bytes) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[name])


def _table(table: BlockTable) -> Table:
    return list(table.items())
