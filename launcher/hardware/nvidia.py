"""Probe NVIDIA's discrete GPUs, and the GB10, whose GPU shares the host's memory."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any

from launcher.hardware.linux import host_memory
from launcher.hardware.machine import Hardware, Host
from launcher.settings.sizes import MIB

_QUERY = ("--query-gpu=name,memory.total,memory.free,uuid", "--format=csv,noheader,nounits")


def probe(host: Host) -> Hardware | None:
    """Return the GPU as MLX reports it, if MLX runs on CUDA."""
    device = host.device
    if not device.get("architecture", "").startswith("sm_"):
        return None
    memory = (device["total_memory"], device["free_memory"])
    hardware = _hardware(host, device["device_name"], *memory, device.get("uuid", ""))
    return replace(
        hardware,
        architecture=device["architecture"],
        runs_kernels=device["compute_capability_major"] >= 8,  # ours need sm_80 or later
    )


def probe_driver(host: Host) -> Hardware | None:
    """Return the GPU as nvidia-smi reports it, for when MLX was built without CUDA."""
    fields = [part.strip() for part in host.run("nvidia-smi", *_QUERY).split("\n")[0].split(",")]
    if len(fields) != 4:
        return None
    total, free = (int(text) * MIB if text.isdigit() else 0 for text in fields[1:3])
    hardware = _hardware(host, fields[0], total, free, fields[3])
    return hardware if hardware.pool_bytes else None


def _hardware(host: Host, name: str, total_bytes: int, free_bytes: int, uuid: str) -> Hardware:
    """Describe a GPU. A GB10's pool is the host's RAM, so a cgroup limit applies to it."""
    gpu = Hardware(
        family="cuda",
        name=name,
        device_bytes=total_bytes,
        pool_bytes=total_bytes,
        pool_basis="CUDA's total",
        shared=False,
        available_bytes=free_bytes,
        device_id=uuid,
    )
    if "GB10" not in name:
        return gpu
    memory = host_memory(host)
    total = min(total_bytes or memory.total_bytes, memory.total_bytes)
    pool = min(total, memory.usable_bytes)
    return replace(
        gpu,
        family="gb10",
        device_bytes=pool,
        pool_bytes=pool,
        pool_basis="the cgroup limit" if pool < total else "CUDA's total, which is RAM",
        shared=True,
        available_bytes=memory.available_bytes,  # CUDA's own figure counts the page cache as used
        installed_bytes=total,
        total_bytes=total,
    )


@cache
def _device(uuid: str) -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def charged_bytes(uuid: str, pids: Collection[int]) -> int | None:
    """Return these processes' GPU memory, or None where the driver hides it, as in Docker."""
    import pynvml

    try:
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(_device(uuid))
    except pynvml.NVMLError:
        return None
    used_bytes = {
        process.pid: process.usedGpuMemory or 0 for process in processes if process.pid in pids
    }
    return sum(used_bytes.values()) or None


def free_bytes(uuid: str) -> int | None:
    import pynvml

    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(_device(uuid)).free)
    except pynvml.NVMLError:
        return None
