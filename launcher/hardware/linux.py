"""Read host memory on Linux, under cgroup v1 and v2 limits."""

import re
from pathlib import Path, PurePosixPath

from launcher.hardware.machine import Host, HostMemory

# For each cgroup version: the mount, the limit files, the usage file, and memory.stat's key prefix.
_V1 = ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")
_V2 = ("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", "")


def host_memory(host: Host) -> HostMemory:
    """Return the host's memory, counting as available only what every cgroup limit allows."""
    meminfo = numbers(host.read("proc/meminfo"))
    total = meminfo["MemTotal"] * 1024
    available = meminfo["MemAvailable"] * 1024
    limits = _cgroup_limits(host, total)
    available = min([available, *(max(limit - used, 0) for limit, used in limits)])
    return HostMemory(total, available, min((limit for limit, _ in limits), default=None))


def numbers(text: str) -> dict[str, int]:
    """Parse the `key value` lines of a kernel file."""
    return {key: int(value) for key, value in re.findall(r"^([\w-]+):?\s+(\d+)", text, re.M)}


def _cgroup_limits(host: Host, total_bytes: int) -> list[tuple[int, int]]:
    """Return (limit, unreclaimable use) for each cgroup, from ours up, that limits below RAM."""
    membership = host.read("proc/self/cgroup")
    # A hybrid host has both lines, and its memory controller is the v1 one.
    v1 = re.search(r"^\d+:(?:\w+,)*memory(?:,\w+)*:/(.*)$", membership, re.M)
    line = v1 or re.search(r"^0::/(.*)$", membership, re.M)
    mount, limit_files, usage_file, prefix = _V1 if v1 else _V2
    group = PurePosixPath(line[1] if line else "")
    limits = []
    for folder in (Path(mount, part) for part in (group, *group.parents)):
        stat = numbers(host.read(folder / "memory.stat"))
        texts = [host.read(folder / name) for name in limit_files]
        values = [int(text) for text in texts if text.isdigit()]
        limit = min([*values, stat.get("hierarchical_memory_limit", total_bytes)])
        if limit < total_bytes:
            page_cache = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("inactive", "active"))
            limits.append((limit, max(int(host.read(folder / usage_file) or 0) - page_cache, 0)))
    return limits
