"""Finding a client's stop strings in text that comes in pieces."""

from collections.abc import Collection
from itertools import compress


class StopScanner:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Collection[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._pending = ""
        self._shown: list[bool] = []  # for each pending character

    def scan(self, text: str, shown: bool = True) -> str:
        """Add text, and return the part that can be sent now.

        Text that is not `shown`, such as a hidden special token, can be part of a stop string but
        is never returned.
        """
        if not self._stops:
            return text if shown else ""
        if self.found:
            return ""
        self._shown += [shown] * len(text)
        self._pending += text
        text = self._pending
        # The earliest stop string wins, and of those at one position the longest.
        hits = [(text.find(stop), -len(stop), stop) for stop in self._stops if stop in text]
        if hits:
            index, _, self.found = min(hits)
            return self._release(index)
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        partial_matches = (
            index for index in starts if any(stop.startswith(text[index:]) for stop in self._stops)
        )
        return self._release(next(partial_matches, len(text)))

    def flush(self) -> str:
        """Return the text that was held back, unless a stop string was found."""
        return "" if self.found else self._release(len(self._pending))

    def _release(self, count: int) -> str:
        """Remove the first `count` pending characters, and return those that are shown."""
        text = "".join(compress(self._pending[:count], self._shown))
        self._pending = self._pending[count:]
        self._shown = self._shown[count:]
        return text
