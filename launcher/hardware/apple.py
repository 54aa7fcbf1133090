"""Apple silicon."""

import ctypes
import struct

from launcher.hardware.linux import host_memory
from launcher.hardware.machine import Hardware, Host

_FOOTPRINT_OFFSET = 72  # of ri_phys_footprint, in the 96 bytes of struct rusage_info_v0


def probe(host: Host) -> Hardware | None:
    working_set = host.device.get("max_recommended_working_set_size")
    if not working_set:
        return None
    return Hardware(
        family="m-series",
        name=host.device["device_name"],
        device_bytes=host.device["memory_size"],
        pool_bytes=working_set,
        pool_basis="Metal's recommended working set",
        shared=True,
        available_bytes=host_memory(host).available_bytes,
    )


def phys_footprint(pid: int) -> int:
    """What macOS charges to a process. RSS leaves out Metal's buffers."""
    usage = ctypes.create_string_buffer(96)
    if ctypes.CDLL(None).proc_pid_rusage(pid, 0, usage) != 0:
        return 0
    return int(struct.unpack_from("=Q", usage.raw, _FOOTPRINT_OFFSET)[0])
