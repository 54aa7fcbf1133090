"""Probe any machine for running on its CPU."""

import ctypes.util
import sys

from launcher.hardware.compiler import Compiler, find_compiler
from launcher.hardware.cpu_cores import usable_cores
from launcher.hardware.kernel_build import is_built
from launcher.hardware.machine import Hardware, Host
from launcher.hardware.memory import host_memory


def probe(host: Host) -> Hardware:
    """Return the CPU, whose pool is the RAM or the cgroup's limit."""
    memory = host_memory(host)
    compiler = find_compiler(host) if sys.platform == "linux" else Compiler()
    return Hardware(
        family="cpu",
        name=host.device.get("device_name") or "CPU",
        device_bytes=memory.usable_bytes,
        pool_bytes=memory.usable_bytes,
        pool_basis="the cgroup limit" if memory.cgroup_limit_bytes else "RAM",
        shared=True,
        available_bytes=memory.available_bytes,
        compressible_bytes=memory.compressible_bytes,
        pressure=memory.pressure,
        openblas=ctypes.util.find_library("openblas"),
        cpu_cores=usable_cores(host),
        compiler=compiler.path,
        compiler_problem=compiler.problem,
        needs_kernel_build=bool(compiler.path) and not is_built(),
    )
