"""Probe AMD Strix Halo, where ROCm allocates from one pool and never from both.

The pools are the VRAM carve-out that the BIOS reserves, and GTT, which is host RAM that the GPU
maps.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from launcher.hardware.linux import host_memory, numbers
from launcher.hardware.machine import Hardware, Host
from launcher.settings.sizes import GIB, format_size

CPU_CORES = 16  # of the Ryzen AI Max+ 395, which a simulation assumes

_PCI_ID = ("0x1002", "0x1586")
_LARGE_CARVE_OUT_BYTES = 4 * GIB  # a smaller one is not worth a visit to the BIOS
_ON_CPU = (
    "Released MLX has no ROCm backend, so on this Strix Halo `launch` runs on the CPU, and the GPU "
    "is idle. To use the GPU, run llama.cpp's Vulkan build: `launch export llama.cpp` prints the "
    "command."
)


def probe(host: Host) -> Hardware | None:
    """Return the GPU, if MLX is a ROCm build that runs on it."""
    return probe_driver(host) if host.device.get("architecture", "").startswith("gfx") else None


def probe_driver(host: Host) -> Hardware | None:
    """Return the GPU as the kernel driver reports it, whether or not MLX can use it."""
    card = find_card(host)
    if card is None:
        return None
    memory = host_memory(host)
    vram_bytes, gtt_bytes = (
        counter(host, card, f"{pool_bytes}_total") for pool_bytes in ("vram", "gtt")
    )
    shared = vram_bytes < gtt_bytes
    pool_bytes = min(gtt_bytes, memory.usable_bytes) if shared else vram_bytes
    if not pool_bytes:
        return None
    stranded = (
        f"GTT ({format_size(gtt_bytes)}) is set above the VRAM carve-out "
        f"({format_size(vram_bytes)}), so ROCm uses only {format_size(pool_bytes)} of RAM and the "
        "carve-out is stranded. Lower ttm.pages_limit below the carve-out, or shrink the "
        "carve-out in the BIOS."
    )
    return Hardware(
        family="strix-halo",
        name="AMD Strix Halo",
        device_bytes=pool_bytes,
        pool_bytes=pool_bytes,
        pool_basis="GTT" if shared else "the VRAM carve-out",
        shared=shared,
        available_bytes=available_bytes(host, card, shared),
        installed_bytes=memory.total_bytes + vram_bytes,
        total_bytes=gtt_bytes if shared else vram_bytes,
        device_id=str(card),
        warnings=(stranded,) if gtt_bytes > vram_bytes > memory.total_bytes else (),
    )


def on_cpu(cpu: Hardware, gpu: Hardware) -> Hardware:
    """Return a Strix Halo whose MLX runs on the CPU. Its pool is the RAM, not the carve-out."""
    return replace(
        cpu, family=gpu.family, name=gpu.name, installed_bytes=gpu.installed_bytes, idle_gpu=gpu
    )


def cpu_warnings(host: Host, gpu: Hardware) -> tuple[str, ...]:
    """Say that the CPU is in use, and how to give it the memory that the BIOS keeps from it."""
    vram_bytes = counter(host, Path(gpu.device_id), "vram_total")
    if vram_bytes <= _LARGE_CARVE_OUT_BYTES:
        return (_ON_CPU,)
    return _ON_CPU, (
        f"The BIOS keeps {format_size(vram_bytes)} as VRAM, which the CPU cannot use. That leaves "
        f"it {format_size(host_memory(host).total_bytes)}. In the BIOS, set the GPU's memory "
        "(often called UMA Frame Buffer Size) to its smallest value. The GPU can then share the "
        "RAM, up to the kernel's ttm.pages_limit."
    )


def find_card(host: Host) -> Path | None:
    """Return the GPU's folder in sysfs, relative to the host's root."""
    for device in sorted(host.root.glob("sys/class/drm/card*/device")):
        card = device.relative_to(host.root)
        if (host.read(card / "vendor"), host.read(card / "device")) == _PCI_ID:
            return card
    return None


def counter(host: Host, card: Path, name: str) -> int:
    """Read one of the driver's mem_info_* counters, in bytes."""
    return int(host.read(card / f"mem_info_{name}") or 0)


def available_bytes(host: Host, card: Path, shared: bool) -> int:
    if shared:
        return host_memory(host).available_bytes
    return counter(host, card, "vram_total") - counter(host, card, "vram_used")


def charged_bytes(host: Host, pids: Collection[int]) -> int | None:
    """Return the GPU memory of these processes, or None if the driver reports none.

    Several file descriptors may describe one DRM client, which is counted once.
    """
    clients = {}
    for pid in pids:
        for path in host.root.glob(f"proc/{pid}/fdinfo/*"):
            info = numbers(host.read(path.relative_to(host.root)))
            kib = info.get("drm-memory-gtt", 0) + info.get("drm-memory-vram", 0)
            clients[pid, info.get("drm-client-id")] = kib * 1024
    return sum(clients.values()) or None
