"""Read host memory as the macOS kernel counts it.

This uses sysctls, which are always current. psutil calls `host_statistics`, which after two calls
may repeat its last result for the rest of the second, and so can miss freed memory.
"""

import ctypes
import struct

from launcher.hardware.machine import Host, HostMemory

_PRESSURES = {2: "warning", 4: "critical"}  # 1 is normal
_FOOTPRINT_OFFSET = 72  # of ri_phys_footprint, in the 96 bytes of struct rusage_info_v0
_LIBC = ctypes.CDLL(None)


def host_memory(host: Host) -> HostMemory:
    """Return the host's memory. What counts as available depends on the kernel's pressure level.

    At normal pressure, it is all that is neither wired nor compressed, since macOS would compress
    the rest.

    At "warning", it is only what can be reclaimed without compressing. At "critical", it is
    nothing.
    """

    def pages(name: str) -> int:
        return host.sysctl(f"vm.page_{name}_count") * host.sysctl("vm.pagesize")

    pressure = _PRESSURES.get(host.sysctl("kern.memorystatus_vm_pressure_level"))
    reclaimable = pages("free") + pages("pageable_external") + pages("purgeable")
    compressible = 0 if pressure else max(pages("pageable_internal") - pages("purgeable"), 0)
    return HostMemory(
        total_bytes=host.sysctl("hw.memsize"),
        available_bytes=0 if pressure == "critical" else reclaimable + compressible,
        compressible_bytes=compressible,
        pressure=pressure,
    )


def sysctl(name: str) -> int:
    """Read an integer sysctl of 4 or 8 bytes. Return 0 if there is no such name."""
    value = ctypes.c_uint64()
    size = ctypes.c_size_t(8)
    _LIBC.sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value


def phys_footprint(pid: int) -> int:
    """Return the memory that macOS charges to a process, or 0 for another user's process.

    Unlike RSS, this includes Metal's buffers.
    """
    usage = ctypes.create_string_buffer(96)
    if _LIBC.proc_pid_rusage(pid, 0, usage) != 0:
        return 0
    return int(struct.unpack_from("=Q", usage.raw, _FOOTPRINT_OFFSET)[0])
