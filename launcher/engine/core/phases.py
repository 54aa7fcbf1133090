"""Time the phases of an engine's start. A process starts one engine, so it has one record."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

_seconds: defaultdict[str, float] = defaultdict(float)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Add the time that the block takes to the phase `name`. Phases must not be nested."""
    began = time.monotonic()
    try:
        yield
    finally:
        _seconds[name] += time.monotonic() - began


def phase_seconds() -> dict[str, float]:
    """Return the seconds of each phase, in the order in which they first ran."""
    return dict(_seconds)
