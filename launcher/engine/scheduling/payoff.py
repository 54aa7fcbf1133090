"""Whether speculation pays, by the clock. It may spend what it has saved, and a little more."""

from collections import deque
from statistics import median_low

# All in the time of one plain step.
_FIRST_CREDIT, _MOST_CREDIT = 4.0, 16.0
_ALLOWANCE = 0.01  # earned by each plain step: the most that is lost where guesses always fail


class Payoff:
    def __init__(self) -> None:
        self._credit = _FIRST_CREDIT
        self._plain_seconds: deque[float] = deque(maxlen=5)

    @property
    def allows(self) -> bool:
        return self._credit > 0 and len(self._plain_seconds) >= 2

    def rows_changed(self) -> None:
        self._plain_seconds.clear()

    def note_plain(self, seconds: float) -> None:
        self._plain_seconds.append(seconds)
        self._earn(_ALLOWANCE)

    def note_speculative(self, seconds: float, tokens_per_row: float) -> None:
        if self._plain_seconds and (plain := median_low(self._plain_seconds)):
            self._earn(tokens_per_row - seconds / plain)

    def _earn(self, steps: float) -> None:
        """A debt is bounded too, or one stall would end speculation for good."""
        self._credit = min(max(self._credit + steps, -_FIRST_CREDIT), _MOST_CREDIT)
