"""With this folder on the path, every process takes the machine for a small Mac: `--as-mac`.

The readings are synthetic, and MLX still computes on the CPU.
"""

import sys
from contextlib import suppress
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from launcher.hardware import detect, gauge
from launcher.hardware.machine import Host
from tests.support import machines

MEMORY_GIB = 7


def this_host(device):
    sysctl = machines.mac_sysctls(MEMORY_GIB).__getitem__
    return Host(Path("/nowhere"), device, lambda *_: "", sysctl, lambda pid: gauge.rss_bytes([pid]))


def pose_as_metal():
    import mlx.core as mx

    limits = [0]
    mx.disable_compile()
    mx.set_wired_limit = lambda limit: (limits.append(limit), limits.pop(0))[1]
    working_set = MEMORY_GIB * 2**30 * 2 // 3
    mx.device_info = lambda: machines.mac_device(
        "Apple Paravirtual device", MEMORY_GIB, working_set
    )


detect.this_host = this_host
if {"launcher.engine.entrypoints.device_info", "launcher.engine.entrypoints.worker"} & {
    *sys.orig_argv
}:
    with suppress(ImportError):
        pose_as_metal()
