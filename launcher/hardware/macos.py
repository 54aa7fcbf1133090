"""Host memory as the kernel of macOS counts it.

Sysctls are always current. `host_statistics`, which psutil asks, may repeat its last answer for
the rest of a second once it has been called twice, so it can miss a release.
"""

import ctypes
import struct

from launcher.hardware.machine import Host, HostMemory

_PRESSURES = {2: "warning", 4: "critical"}  # 1 is normal
_FOOTPRINT_OFFSET = 72  # of ri_phys_footprint, in the 96 bytes of struct rusage_info_v0
_LIBC = ctypes.CDLL(None)


def host_memory(host: Host) -> HostMemory:
    """What can be had depends on the kernel's own verdict, its pressure level.

    While that is normal it includes whatever macOS would compress: all that is not wired.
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
    """An integer of 4 or 8 bytes, or 0 if there is no such name."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    _LIBC.sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value


def phys_footprint(pid: int) -> int:
    """What macOS charges to a process; 0 for another user's. RSS leaves out Metal's buffers."""
    usage = ctypes.create_string_buffer(96)
    if _LIBC.proc_pid_rusage(pid, 0, usage) != 0:
        return 0
    return int(struct.unpack_from("=Q", usage.raw, _FOOTPRINT_OFFSET)[0])
