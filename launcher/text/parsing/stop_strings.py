"""Finding a client's stop strings in text that comes in pieces."""

from collections.abc import Collection
from itertools import compress


class StopScanner:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Collection[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self._shown: list[bool] = []  # for each held character

    def scan(self, text: str, shown: bool = True) -> str:
        """Text that is not `shown` can be part of a stop string, and is never passed on."""
        if not self._stops:
            return text if shown else ""
        if self.found:
            return ""
        self._shown += [shown] * len(text)
        text = self._held = self._held + text
        if hits := [(at, -len(stop), stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, _, self.found = min(hits)
            return self._release(at)
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        begun = (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops))
        return self._release(next(begun, len(text)))

    def flush(self) -> str:
        return "" if self.found else self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return text
