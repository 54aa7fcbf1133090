"""Read host memory on either Linux or macOS."""

from launcher.hardware import linux, macos
from launcher.hardware.machine import Host, HostMemory


def host_memory(host: Host) -> HostMemory:
    return (macos if host.sysctl("hw.memsize") else linux).host_memory(host)
