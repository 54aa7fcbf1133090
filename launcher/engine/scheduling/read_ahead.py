"""Read the machine's memory on a thread just before each poll, so that no step waits for it.

A GPU's driver can take longer to list its processes than a decode step takes.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from launcher.engine.scheduling.memory_monitor import POLL_SECONDS
from launcher.hardware.gauge import Reading

LEAD_SECONDS = 0.02  # how long before the next poll a reading starts
MAX_AGE_SECONDS = 0.06  # a poll that is later than this follows a long step, and can afford to wait


class _Sample(NamedTuple):
    reading: Reading
    mlx_bytes: int  # the least that MLX held while it was read
    began: float


class ReadAhead:
    """Gives each poll a recent reading. Every reading is used once, so a second poll reads anew."""

    def __init__(
        self, count_mlx_bytes: Callable[[], int], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._count_mlx_bytes = count_mlx_bytes
        self._clock = clock
        self._timer: threading.Timer | None = None
        self._samples: list[_Sample] = []  # the latest timer puts its one sample here

    def take(self, read: Callable[[], Reading], mlx_bytes: int) -> Reading:
        """Return a reading for MLX's present `mlx_bytes`, and schedule the next one.

        What MLX has allocated since a sample is added to it. What MLX has freed may still be
        charged to the process, so then only a new reading will do.
        """
        if self._timer:
            self._timer.cancel()
        sample = self._samples.pop() if self._samples else None
        is_recent = sample and self._clock() - sample.began <= MAX_AGE_SECONDS
        if sample and is_recent and mlx_bytes >= sample.mlx_bytes:
            reading = _after_allocating(sample.reading, mlx_bytes - sample.mlx_bytes)
        else:
            reading = read()
        self._samples = []
        delay = POLL_SECONDS - LEAD_SECONDS
        self._timer = threading.Timer(delay, self._sample, (read, self._samples))
        self._timer.daemon = True
        self._timer.start()
        return reading

    def _sample(self, read: Callable[[], Reading], samples: list[_Sample]) -> None:
        began = self._clock()
        mlx_bytes = self._count_mlx_bytes()
        reading = read()
        samples.append(_Sample(reading, min(mlx_bytes, self._count_mlx_bytes()), began))


def _after_allocating(reading: Reading, num_bytes: int) -> Reading:
    footprint_bytes = reading.footprint_bytes
    available_bytes = reading.available_bytes
    return replace(
        reading,
        footprint_bytes=footprint_bytes and footprint_bytes + num_bytes,
        available_bytes=None if available_bytes is None else available_bytes - num_bytes,
    )
