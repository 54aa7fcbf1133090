"""Measure how much of the pool our processes take, and how much is still available."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from launcher.hardware import amd, nvidia
from launcher.hardware.machine import Hardware, Host
from launcher.hardware.memory import host_memory


@dataclass(frozen=True)
class Reading:
    """One measurement of memory. The footprint is what counts against the budget."""

    footprint_bytes: int | None  # None where the driver does not say
    available_bytes: int | None
    rss_bytes: int = 0
    device_bytes: int | None = None  # the GPU memory that the driver charges to our processes
    compressible_bytes: int = 0  # as in HostMemory
    pressure: str | None = None  # as in HostMemory


Gauge = Callable[[Collection[int]], Reading]  # takes the ids of the processes to measure


def rss_bytes(pids: Collection[int]) -> int:
    """Return the total resident memory of those processes that still exist."""
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def process_tree(pid: int) -> list[int]:
    """Return the ids of a process and all its descendants, or none if it has ended."""
    try:
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    except psutil.Error:
        return []


def make_gauge(hardware: Hardware, host: Host) -> Gauge:
    """Return the function that measures memory on this family of hardware."""

    def on_host(footprint: Callable[[Collection[int]], int]) -> Gauge:
        """Make a gauge for a machine where the operating system reports the whole footprint."""

        def read(pids: Collection[int]) -> Reading:
            memory = host_memory(host)
            rss = rss_bytes(pids)
            return Reading(
                footprint(pids),
                memory.available_bytes,
                rss,
                compressible_bytes=memory.compressible_bytes,
                pressure=memory.pressure,
            )

        return read

    def with_gpu(
        charged: Callable[[Collection[int]], int | None], available: Callable[[], int | None]
    ) -> Gauge:
        """Make a gauge that asks the GPU's driver, and adds RSS where the pool is host memory."""

        def read(pids: Collection[int]) -> Reading:
            rss = rss_bytes(pids)
            device_bytes = charged(pids)
            footprint = device_bytes
            if device_bytes and hardware.shared:
                footprint = device_bytes + rss
            return Reading(footprint, available(), rss, device_bytes)

        return read

    def cuda(pids: Collection[int]) -> int | None:
        return nvidia.charged_bytes(hardware.device_id, pids)

    return {
        "cpu": on_host(rss_bytes),
        "m-series": on_host(lambda pids: sum(map(host.footprint, pids))),
        "gb10": with_gpu(cuda, lambda: host_memory(host).available_bytes),
        "cuda": with_gpu(cuda, lambda: nvidia.free_bytes(hardware.device_id)),
        "strix-halo": with_gpu(
            lambda pids: amd.charged_bytes(host, pids),
            lambda: amd.available_bytes(host, Path(hardware.device_id), hardware.shared),
        ),
    }["cpu" if hardware.idle_gpu else hardware.family]
