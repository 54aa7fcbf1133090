"""Watching a process tree's memory from outside it."""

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
    def __init__(self, hardware: Hardware, pid: int) -> None:
        self._gauge, self._pid = make_gauge(hardware, this_host({})), pid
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
        """The worst of each figure since the last call."""
        readings, self._readings = [*self._readings, self.read()], []

        def worst(choose: Any, name: str) -> Any:
            return choose(
                (v for r in readings if (v := getattr(r, name)) is not None), default=None
            )

        return Reading(
            worst(max, "footprint_bytes"),
            worst(min, "available_bytes"),
            worst(max, "rss_bytes"),
            worst(max, "device_bytes"),
        )

    def series(self, label: str, since: float) -> list[dict[str, Any]]:
        return [
            {"label": label, "seconds": round(at - since, 2), "footprint_bytes": size}
            for at, size in self._series
        ]

    def _poll(self) -> None:
        polls, pids = 0, [self._pid]
        while not self._stop.wait(POLL_SECONDS):
            pids = pids if polls % _TREE_EVERY else process_tree(self._pid)
            polls += 1
            reading = self._gauge(pids)
            self._readings.append(reading)
            if reading.footprint_bytes:
                self._note(time.monotonic(), reading.footprint_bytes)

    def _note(self, now: float, size: int) -> None:
        """Each point is the peak of an interval, which doubles whenever the series gets long."""
        series = self._series
        if series and now - series[-1][0] < self._interval:
            series[-1] = series[-1][0], max(series[-1][1], size)
            return
        series.append((now, size))
        if len(series) == _SERIES_POINTS:
            self._series = [
                (a[0], max(a[1], b[1])) for a, b in zip(series[::2], series[1::2], strict=True)
            ]
            self._interval *= 2
