"""Probe AMD Strix Halo, where ROCm allocates from one pool and never from both.

The pools are the VRAM carve-out that the BIOS reserves, and GTT, which is host RAM that the GPU
maps.
"""

from collections.abc import Collection
from pathlib import Path

from launcher.hardware.linux import host_memory, numbers
from launcher.hardware.machine import Hardware, Host
from launcher.settings.sizes import format_size

_PCI_ID = ("0x1002", "0x1586")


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
