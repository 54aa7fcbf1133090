"""Live readings: what our processes take from the pool, and what is left of it."""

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
    footprint_bytes: int | None  # None where the driver does not say
    available_bytes: int | None
    rss_bytes: int = 0
    device_bytes: int | None = None  # the GPU memory that is charged to us
    compressible_bytes: int = 0  # of what is available; see HostMemory
    pressure: str | None = None  # as in HostMemory


Gauge = Callable[[Collection[int]], Reading]


def rss_bytes(pids: Collection[int]) -> int:
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def process_tree(pid: int) -> list[int]:
    try:
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    except psutil.Error:
        return []


def make_gauge(hardware: Hardware, host: Host) -> Gauge:
    def on_host(footprint: Callable[[Collection[int]], int]) -> Gauge:
        def read(pids: Collection[int]) -> Reading:
            memory, rss = host_memory(host), rss_bytes(pids)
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
        def read(pids: Collection[int]) -> Reading:
            rss, device = rss_bytes(pids), charged(pids)
            footprint = device and device + (rss if hardware.shared else 0)
            return Reading(footprint, available(), rss, device)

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
    }[hardware.family]
