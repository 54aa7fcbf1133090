"""Watch the memory of a process tree from outside it."""

import threading
import time
from types import TracebackType
from typing import Any, Self

from launcher.hardware.detect import this_host
from launcher.hardware.gauge import Reading, make_gauge, process_tree
from launcher.hardware.machine import Hardware

POLL_SECONDS = 0.05
_TREE_EVERY = 10  # polls; listing the children takes longer than reading their memory
_SERIES_POINTS = 2000


class Monitor:
    """A context manager that polls a process tree's memory in a background thread."""

    def __init__(self, hardware: Hardware, pid: int) -> None:
        self._gauge = make_gauge(hardware, this_host({}))
        self._pid = pid
        self._readings: list[Reading] = []
        self._series: list[tuple[float, int]] = []
        self._interval = 0.25
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._stop.set()
        self._thread.join()

    def read(self) -> Reading:
        return self._gauge(process_tree(self._pid))

    def take(self) -> Reading:
        """Return the worst value of each figure since the last call, and start a new period."""
        readings = [*self._readings, self.read()]
        self._readings = []

        def worst(choose: Any, name: str) -> Any:
            values = (getattr(reading, name) for reading in readings)
            return choose((value for value in values if value is not None), default=None)

        return Reading(
            worst(max, "footprint_bytes"),
            worst(min, "available_bytes"),
            worst(max, "rss_bytes"),
            worst(max, "device_bytes"),
        )

    def series(self, label: str, since: float) -> list[dict[str, Any]]:
        """Return the footprint over time, with times relative to `since`."""
        return [
            {"label": label, "seconds": round(timestamp - since, 2), "footprint_bytes": size_bytes}
            for timestamp, size_bytes in self._series
        ]

    def _poll(self) -> None:
        num_polls = 0
        pids = [self._pid]
        while not self._stop.wait(POLL_SECONDS):
            if num_polls % _TREE_EVERY == 0:
                pids = process_tree(self._pid)
            num_polls += 1
            reading = self._gauge(pids)
            self._readings.append(reading)
            if reading.footprint_bytes:
                self._add_to_series(time.monotonic(), reading.footprint_bytes)

    def _add_to_series(self, now: float, size_bytes: int) -> None:
        """Record a footprint. Each point of the series is the peak over an interval.

        When the series gets long, neighbouring points are merged and the interval doubles.
        """
        series = self._series
        if series and now - series[-1][0] < self._interval:
            series[-1] = series[-1][0], max(series[-1][1], size_bytes)
            return
        series.append((now, size_bytes))
        if len(series) == _SERIES_POINTS:
            self._series = [
                (earlier[0], max(earlier[1], later[1]))
                for earlier, later in zip(series[::2], series[1::2], strict=True)
            ]
            self._interval *= 2
