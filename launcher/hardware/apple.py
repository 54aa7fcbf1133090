"""Probe Apple silicon."""

from launcher.hardware.machine import Hardware, Host
from launcher.hardware.macos import host_memory


def probe(host: Host) -> Hardware | None:
    """Return the GPU, if MLX runs on Metal. Its pool is the recommended working set."""
    working_set = host.device.get("max_recommended_working_set_size")
    if not working_set:
        return None
    memory = host_memory(host)
    return Hardware(
        family="m-series",
        name=host.device["device_name"],
        device_bytes=host.device["memory_size"],
        pool_bytes=working_set,
        pool_basis="Metal's recommended working set",
        shared=True,
        available_bytes=memory.available_bytes,
        compressible_bytes=memory.compressible_bytes,
        pressure=memory.pressure,
    )
