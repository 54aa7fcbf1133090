"""A request as the scheduler tracks it."""

from array import array
from dataclasses import dataclass, field

from launcher.engine.protocol.request import Request


@dataclass(eq=False)
class Sequence:
    request: Request
    arrival: int
    tokens: "array[int]"  # the prompt, then the answer so far
    max_length: int
    key: int = -1  # of its state in the runner, while it runs
    computed: int = 0  # tokens that its state holds
    capacity: int = 0  # tokens that its reservation covers
    held_bytes: int = 0  # its reservation
    cached_tokens: int = 0
    snapshot_at: list[int] = field(default_factory=list)
    ended: bool = False
    suspect: bool = False  # it was in a step that failed, so it runs alone from now on
    held_since: float | None = None  # since when other programs have kept it from starting

    @property
    def unread(self) -> int:
        """Tokens left to prefill. The last one is always fed by a decode step."""
        return max(len(self.tokens) - 1 - self.computed, 0)

    @property
    def next_chunk(self) -> int:
        """The most that one chunk may read: it stops where a snapshot is due."""
        return self.snapshot_at[0] - self.computed if self.snapshot_at else self.unread
