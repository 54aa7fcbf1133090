"""AMD Strix Halo. ROCm allocates from the VRAM carve-out or from GTT, never from both."""

from collections.abc import Collection
from pathlib import Path

from launcher.hardware.linux import host_memory, numbers
from launcher.hardware.machine import Hardware, Host
from launcher.settings.sizes import format_size

_PCI_ID = ("0x1002", "0x1586")


def probe(host: Host) -> Hardware | None:
    """The GPU, if MLX is a ROCm build that runs on it."""
    return probe_driver(host) if host.device.get("architecture", "").startswith("gfx") else None


def probe_driver(host: Host) -> Hardware | None:
    card = find_card(host)
    if card is None:
        return None
    memory = host_memory(host)
    vram, gtt = (counter(host, card, f"{pool}_total") for pool in ("vram", "gtt"))
    shared = vram < gtt
    pool = min(gtt, memory.usable_bytes) if shared else vram
    if not pool:
        return None
    stranded = (
        f"GTT ({format_size(gtt)}) is set above the VRAM carve-out ({format_size(vram)}), so ROCm "
        f"uses only {format_size(pool)} of RAM and the carve-out is stranded. Lower "
        "ttm.pages_limit below the carve-out, or shrink the carve-out in the BIOS."
    )
    return Hardware(
        family="strix-halo",
        name="AMD Strix Halo",
        device_bytes=pool,
        pool_bytes=pool,
        pool_basis="GTT" if shared else "the VRAM carve-out",
        shared=shared,
        available_bytes=available_bytes(host, card, shared),
        installed_bytes=memory.total_bytes + vram,
        total_bytes=gtt if shared else vram,
        device_id=str(card),
        warnings=(stranded,) if gtt > vram > memory.total_bytes else (),
    )


def find_card(host: Host) -> Path | None:
    for device in sorted(host.root.glob("sys/class/drm/card*/device")):
        card = device.relative_to(host.root)
        if (host.read(card / "vendor"), host.read(card / "device")) == _PCI_ID:
            return card
    return None


def counter(host: Host, card: Path, name: str) -> int:
    return int(host.read(card / f"mem_info_{name}") or 0)


def available_bytes(host: Host, card: Path, shared: bool) -> int:
    if shared:
        return host_memory(host).available_bytes
    return counter(host, card, "vram_total") - counter(host, card, "vram_used")


def charged_bytes(host: Host, pids: Collection[int]) -> int | None:
    """GPU memory of these processes. Several descriptors may describe one client."""
    clients = {}
    for pid in pids:
        for path in host.root.glob(f"proc/{pid}/fdinfo/*"):
            info = numbers(host.read(path.relative_to(host.root)))
            kib = info.get("drm-memory-gtt", 0) + info.get("drm-memory-vram", 0)
            clients[pid, info.get("drm-client-id")] = kib * 1024
    return sum(clients.values()) or None
