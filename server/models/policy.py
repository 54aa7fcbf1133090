"""The policy for loading and unloading models. It reads no clock and starts no process.

A model holds its share of the budget from the decision to load it until its engine has exited. The
shares that are held, and the loans of `loans.py`, never add up to more than the room for models.

A *turn* is the time for which a newly loaded model keeps accepting requests although another model
is waiting for its memory. It prevents thrashing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from server.models.loans import Loan, adjust_loans

TURN_LOADS = 2  # a turn lasts this many load times, so busy models work twice as long as they load
LEAST_TURN_SECONDS = 1.0
LINGER_SECONDS = 0.5  # within its turn, a model waits this long for a client's next request
FIRST_RETRY_SECONDS = 5
LAST_RETRY_SECONDS = 300

# A closed model finishes the requests that it has admitted, and new ones wait.
State = Literal["unloaded", "loading", "open", "closed", "stopping"]


@dataclass(eq=False)
class ModelState:
    """What the policy knows about one model."""

    name: str
    share_bytes: int
    pinned: bool = False
    idle_timeout: float | None = None
    loan: Loan = field(default_factory=Loan)
    state: State = "unloaded"
    admitted: int = 0  # requests that were handed to its engine
    waiting_since: float | None = None  # since when requests have waited for its turn
    last_used: float = 0
    load_began: float = 0
    load_seconds: float = math.inf  # of its latest load
    turn_ends: float = math.inf
    retry_at: float = -math.inf
    retry_seconds: float = FIRST_RETRY_SECONDS

    def note_requests(self, admitted: int, waiting: int, now: float) -> None:
        """Record how many of its requests are in the engine, and how many wait for its turn."""
        if admitted or self.admitted:
            self.last_used = now
        self.admitted = admitted
        if not waiting:
            self.waiting_since = None
        elif self.waiting_since is None:
            self.waiting_since = now

    def begin_load(self, now: float) -> None:
        self.state = "loading"
        self.load_began = now

    def note_ready(self, now: float) -> None:
        """Open the model after a load, and start its turn.

        The faster of the last two loads sets the turn's length. Otherwise one slow load would also
        make the other models wait through a long turn.
        """
        self.state = "open"
        self.last_used = now
        self.retry_seconds = FIRST_RETRY_SECONDS
        previous = self.load_seconds
        self.load_seconds = now - self.load_began
        self.turn_ends = now + max(
            TURN_LOADS * min(previous, self.load_seconds), LEAST_TURN_SECONDS
        )

    def note_ended(self) -> None:
        self.state = "unloaded"
        self.turn_ends = math.inf
        self.loan.cancel()

    def note_failure(self, now: float) -> None:
        """Back off exponentially after a failed load.

        Otherwise every request for this model would evict a working one.
        """
        self.retry_at = now + self.retry_seconds
        self.retry_seconds = min(2 * self.retry_seconds, LAST_RETRY_SECONDS)

    @property
    def idle(self) -> bool:
        return self.state in ("open", "closed") and not self.admitted

    def may_leave(self, now: float) -> bool:
        """Return whether it may be evicted: it is closed, its turn is over, or it has idled."""
        has_lingered = self.idle and now >= self.last_used + LINGER_SECONDS
        return self.state == "closed" or now >= self.turn_ends or has_lingered

    def has_timed_out(self, now: float) -> bool:
        """Return whether it has had no request for its `idle_timeout`."""
        unused = self.idle and self.waiting_since is None
        return unused and now >= self.last_used + (self.idle_timeout or math.inf)


def decide(models: Sequence[ModelState], shareable_bytes: int, now: float) -> list[ModelState]:
    """Update every model's state and loan, and return the models whose state changed."""
    previous = [model.state for model in models]
    for model in models:
        if model.has_timed_out(now):
            model.state = "stopping"
    leaving, spare_bytes = _make_room(models, shareable_bytes, now)
    for model in models:
        if model in leaving:
            model.state = "closed" if model.admitted else "stopping"
        elif model.state == "closed":
            model.state = "open"
    serving = [model for model in models if model.state in ("open", "closed")]
    spare_bytes -= _total_loan([model for model in models if model not in serving])
    adjust_loans([(model.loan, model.share_bytes) for model in serving], spare_bytes)
    return [model for model, state in zip(models, previous, strict=True) if model.state != state]


def _make_room(
    models: Sequence[ModelState], shareable_bytes: int, now: float
) -> tuple[list[ModelState], int]:
    """Start the loads that fit. Return the models to evict for the others, and the room to lend.

    Models load in the order in which they began to wait. A later model overtakes an earlier one
    only into memory that is free now and that the earlier one will not need.
    """
    lent_bytes = _total_loan(models)
    leaving = []
    for model in models:
        if model.pinned and model.state == "unloaded" and now >= model.retry_at:
            model.begin_load(now)
    shareable_bytes -= _total_share([model for model in models if model.pinned])
    models = [model for model in models if not model.pinned]
    staying = [model for model in models if model.state not in ("unloaded", "stopping")]
    staying.sort(key=lambda model: _leaving_order(model, now))
    resident = [model for model in models if model.state != "unloaded"]
    free_now = shareable_bytes - _total_share(resident)
    free_later = shareable_bytes - _total_share(staying)
    waiting = [
        model for model in models if model.waiting_since is not None and model not in staying
    ]
    for model in sorted(waiting, key=lambda model: model.waiting_since or 0):
        if now < model.retry_at or model.share_bytes > free_later + _total_share(staying):
            continue
        victims = _choose_victims(staying, model.share_bytes - free_later)
        staying = [loaded for loaded in staying if loaded not in victims]
        free_later += _total_share(victims) - model.share_bytes
        fits_now = model.share_bytes <= free_now - lent_bytes
        if not victims and model.state == "unloaded" and fits_now:
            model.begin_load(now)
            free_now -= model.share_bytes
        elif all(loaded.may_leave(now) for loaded in victims):
            leaving += victims
    return leaving, min(free_now, free_later)


def _leaving_order(model: ModelState, now: float) -> tuple[bool, bool, bool, float]:
    """Rank a model for eviction: idle past its turn, closed, idle, busy; then the oldest."""
    can_leave_now = model.idle and model.may_leave(now)
    since = model.last_used if model.idle else model.turn_ends
    return not can_leave_now, model.state != "closed", not model.idle, since


def _choose_victims(models: Sequence[ModelState], needed_bytes: int) -> list[ModelState]:
    """Return the first models whose shares cover `needed_bytes`, less any that is not needed."""
    chosen = list(models)
    for model in reversed(models):
        if _total_share(chosen) - model.share_bytes >= needed_bytes:
            chosen.remove(model)
    return chosen


def _total_loan(models: Sequence[ModelState]) -> int:
    return sum(model.loan.held_bytes for model in models)


def _total_share(models: Sequence[ModelState]) -> int:
    return sum(model.share_bytes for model in models)
