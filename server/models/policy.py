"""Which models are loaded, and whose turn it is. It has no clock and starts no process.

A model holds its share from the order to load until its engine has ended, and the shares that are
held never pass the room.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

TURN_LOADS = 2  # a turn lasts this many times its load, so loading takes a third of the time
LEAST_TURN_SECONDS = 1.0
LINGER_SECONDS = 0.5  # within its turn, a model waits this long for a client's next request
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 5, 300

# A closed model finishes the requests that it has admitted, and new ones wait.
State = Literal["unloaded", "loading", "open", "closed", "stopping"]


@dataclass(eq=False)
class ModelState:
    """One model, as the policy sees it."""

    name: str
    share_bytes: int
    pinned: bool = False
    idle_timeout: float | None = None
    state: State = "unloaded"
    admitted: int = 0
    waiting_since: float | None = None
    last_used: float = 0
    load_began: float = 0
    load_seconds: float = math.inf  # of its latest load
    turn_ends: float = math.inf
    retry_at: float = -math.inf
    retry_seconds: float = FIRST_RETRY_SECONDS

    def note_requests(self, admitted: int, waiting: int, now: float) -> None:
        if admitted or self.admitted:
            self.last_used = now
        self.admitted = admitted
        if not waiting:
            self.waiting_since = None
        elif self.waiting_since is None:
            self.waiting_since = now

    def note_ready(self, now: float) -> None:
        """The quicker of two loads sets the turn, or one slow load would be waited for thrice."""
        self.state, self.last_used, self.retry_seconds = "open", now, FIRST_RETRY_SECONDS
        before, self.load_seconds = self.load_seconds, now - self.load_began
        self.turn_ends = now + max(TURN_LOADS * min(before, self.load_seconds), LEAST_TURN_SECONDS)

    def note_ended(self) -> None:
        self.state, self.turn_ends = "unloaded", math.inf

    def note_failure(self, now: float) -> None:
        """It rests, or each request for a broken model would push a sound one out."""
        self.retry_at = now + self.retry_seconds
        self.retry_seconds = min(2 * self.retry_seconds, LAST_RETRY_SECONDS)

    @property
    def idle(self) -> bool:
        return self.state in ("open", "closed") and not self.admitted

    def may_leave(self, now: float) -> bool:
        lingered = self.idle and now >= self.last_used + LINGER_SECONDS
        return self.state == "closed" or now >= self.turn_ends or lingered

    def has_timed_out(self, now: float) -> bool:
        unused = self.idle and self.waiting_since is None
        return unused and now >= self.last_used + (self.idle_timeout or math.inf)


def decide(seats: Sequence[ModelState], room_bytes: int, now: float) -> list[ModelState]:
    """Move the seats on, and return those whose state has changed."""
    before = [seat.state for seat in seats]
    for seat in seats:
        if seat.has_timed_out(now):
            seat.state = "stopping"
    leaving = set(_make_room(seats, room_bytes, now))
    for seat in seats:
        if seat in leaving:
            seat.state = "closed" if seat.admitted else "stopping"
        elif seat.state == "closed":
            seat.state = "open"
    return [seat for seat, state in zip(seats, before, strict=True) if seat.state != state]


def _make_room(seats: Sequence[ModelState], room_bytes: int, now: float) -> Iterator[ModelState]:
    """Start the loads that fit, and yield the models that must leave for the others.

    Models are served in the order in which they began to wait. One passes an earlier one only
    into memory that is free now, and that the earlier one will not need.
    """
    for seat in seats:
        if seat.pinned and seat.state == "unloaded" and now >= seat.retry_at:
            seat.state, seat.load_began = "loading", now
    room_bytes -= _total([seat for seat in seats if seat.pinned])
    seats = [seat for seat in seats if not seat.pinned]
    staying = [seat for seat in seats if seat.state not in ("unloaded", "stopping")]
    staying.sort(key=lambda seat: _leaving_order(seat, now))
    free_now = room_bytes - _total([seat for seat in seats if seat.state != "unloaded"])
    free_later = room_bytes - _total(staying)
    waiting = [s for s in seats if s.waiting_since is not None and s not in staying]
    for seat in sorted(waiting, key=lambda seat: seat.waiting_since or 0):
        if now < seat.retry_at or seat.share_bytes > free_later + _total(staying):
            continue
        victims = _first_that_free(staying, seat.share_bytes - free_later)
        staying = [each for each in staying if each not in victims]
        free_later += _total(victims) - seat.share_bytes
        if not victims and seat.state == "unloaded" and seat.share_bytes <= free_now:
            seat.state, seat.load_began = "loading", now
            free_now -= seat.share_bytes
        elif all(each.may_leave(now) for each in victims):
            yield from victims


def _leaving_order(seat: ModelState, now: float) -> tuple[bool, bool, bool, float]:
    at_once = seat.idle and seat.may_leave(now)
    since = seat.last_used if seat.idle else seat.turn_ends
    return not at_once, seat.state != "closed", not seat.idle, since


def _first_that_free(seats: Sequence[ModelState], size: int) -> list[ModelState]:
    """The first that add up to `size`, less any that a later, larger one makes needless."""
    chosen = list(seats)
    for seat in reversed(seats):
        if _total(chosen) - seat.share_bytes >= size:
            chosen.remove(seat)
    return chosen


def _total(seats: Sequence[ModelState]) -> int:
    return sum(seat.share_bytes for seat in seats)
