"""Count the cores that this process can keep busy on Linux."""

import re
from pathlib import Path, PurePosixPath

from launcher.hardware.machine import Host


def usable_cores(host: Host) -> int:
    """Return the physical cores in our affinity mask, up to the cgroup's quota. It is at least 1.

    A core's second hardware thread shares its vector units, and so does not count.
    """
    allowed = re.search(r"^Cpus_allowed_list:\s*(\S+)", host.read("proc/self/status"), re.M)
    cores = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", allowed[1] if allowed else ""):
        for cpu in range(int(first), int(last or first) + 1):
            siblings = host.read(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            cores.add(siblings or str(cpu))
    return max(min([len(cores), *_quotas(host)]), 1)


def _quotas(host: Host) -> list[int]:
    """Return the whole cores that each cgroup allows, from ours up, if it has a limit."""
    membership = host.read("proc/self/cgroup")
    v1 = re.search(r"^\d+:(?:\w+,)*cpu(?:,\w+)*:/(.*)$", membership, re.M)
    line = v1 or re.search(r"^0::/(.*)$", membership, re.M)
    mount = "sys/fs/cgroup/cpu" if v1 else "sys/fs/cgroup"
    files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if v1 else ("cpu.max",)
    group = PurePosixPath(line[1] if line else "")
    texts = (
        " ".join(host.read(Path(mount, folder, name)) for name in files)
        for folder in (group, *group.parents)
    )
    limits = filter(None, (re.fullmatch(r"(\d+) (\d+)", text) for text in texts))
    return [int(limit[1]) // int(limit[2]) for limit in limits]
