"""Check the machine for problems that users would otherwise discover through a crash."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from launcher.errors import SettingsError
from launcher.hardware import amd
from launcher.hardware.detect import own_profile
from launcher.hardware.machine import Hardware, Host
from launcher.hardware.memory import host_memory
from launcher.instances import find_instances, overcommitment
from launcher.planner import Planner
from launcher.planning.derive import OPENBLAS_FIX
from launcher.planning.environment import misread_variables
from launcher.settings.layers import environment_layers, unknown_variables
from launcher.settings.sizes import GIB, MIB, format_size

LARGE_SHARE = 0.10  # warn if another process holds this fraction of the pool
RISKY_WIRED_SHARE = 0.92  # of memory; Apple's default wired limit never exceeds 0.91
SMALL_GTT_SHARE = 0.70  # of RAM; the kernel's default is one half
PERSONAL_TOPICS = ("other processes", "variables")  # their messages reveal what the user runs

_ROSETTA = "MLX does not use it. Install an arm64 Python, not one under Rosetta, and reinstall."


@dataclass(frozen=True)
class Check:
    """One line of `launch doctor`'s output."""

    topic: str
    status: str  # ok, warning or error
    message: str


def diagnose(
    host: Host, hardware: Hardware, environ: Mapping[str, str], processes: Mapping[str, int]
) -> list[Check]:
    """Run the checks that apply to this hardware. `processes` is from `large_processes`."""
    summary = f"{hardware.name} ({hardware.backend.name}), pool {format_size(hardware.pool_bytes)}"
    backend_checks = [
        Check("backend", "error" if warning == hardware.mlx_problem else "warning", warning)
        for warning in hardware.warnings
    ]
    checks = backend_checks or [Check("backend", "ok", summary)]
    gpu = hardware.idle_gpu or hardware
    topics = {
        "cgroup": _cgroup_warnings(host, hardware),
        "other processes": (
            f"{name} holds {format_size(size_bytes)} of the pool. Stop it, or lower the budget."
            for name, size_bytes in processes.items()
            if size_bytes >= LARGE_SHARE * hardware.pool_bytes
        ),
        "variables": iter(misread_variables(environ) + unknown_variables(environ)),
    }
    if hardware.backend.name == "cpu" and (hardware.compiler or hardware.compiler_problem):
        topics["CPU kernels"] = filter(None, [hardware.compiler_problem])
    if hardware.backend.name == "cpu" and not hardware.compiler:
        topics["OpenBLAS"] = iter([] if hardware.openblas else [f"It is missing. {OPENBLAS_FIX}"])
    if hardware.family == "cpu" and host.run("sysctl", "-n", "hw.optional.arm64") == "1":
        topics["Apple GPU"] = iter([_ROSETTA])
    if gpu.family == "m-series":
        topics["wired limit"] = _wired_limit_warnings(host, gpu)
        topics["memory pressure"] = _pressure_warnings(gpu)
    if gpu.family == "strix-halo":
        topics["GTT"] = _gtt_warnings(host, gpu, [] if gpu is hardware else list(gpu.warnings))
    for topic, messages in topics.items():
        warnings = [Check(topic, "warning", message) for message in messages]
        checks += warnings or [Check(topic, "ok", "fine")]
    try:
        environment_layers(environ)
    except SettingsError as error:
        checks = [check for check in checks if (check.topic, check.status) != ("variables", "ok")]
        checks += [Check("variables", "error", str(problem)) for problem in error.problems]
    return checks


def other_launches(hardware: Hardware, environ: Mapping[str, str]) -> Check:
    """Check that a `launch` started here would fit beside the instances that are running."""
    instances = find_instances(hardware, environ)
    budget_bytes = 0
    if instances:
        with suppress(SettingsError):
            planner = replace(Planner.gather(environ=environ, hardware=hardware), sizer=None)
            budget_bytes = planner.plan().budget.bytes
    warnings = overcommitment(instances, budget_bytes, hardware.pool_bytes)
    if warnings:
        return Check("other launches", "warning", warnings[0])
    return Check("other launches", "ok", "fine")


def large_processes(host: Host, hardware: Hardware) -> dict[str, int]:
    """Return the bytes of the pool that each other process holds, by its name and pid."""
    bytes_by_pid: dict[int, int] = {}
    names = {}
    for process in psutil.process_iter(["name", "memory_info"]):
        names[process.pid] = process.info["name"]
        if hardware.shared:
            rss = getattr(process.info["memory_info"], "rss", 0)
            bytes_by_pid[process.pid] = host.footprint(process.pid) or rss
    query = ("--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")
    for line in host.run("nvidia-smi", *query).splitlines():
        pid, _, mib = line.partition(", ")
        if pid.isdigit() and mib.isdigit():
            bytes_by_pid[int(pid)] = bytes_by_pid.get(int(pid), 0) + int(mib) * MIB
    bytes_by_pid.pop(os.getpid(), None)
    return {
        f"{names.get(pid, 'A process')} (pid {pid})": size for pid, size in bytes_by_pid.items()
    }


def _cgroup_warnings(host: Host, hardware: Hardware) -> Iterator[str]:
    memory = host_memory(host)
    if limit := memory.cgroup_limit_bytes:
        gpu_note = (
            " GPU memory is not charged to it, so it protects nothing: only the budget "
            "(--gpu-memory-utilization-gb) limits what the GPU takes."
            if hardware.shared and hardware.backend.name in ("cuda", "rocm")
            else ""
        )
        yield (
            f"A cgroup limits memory to {format_size(limit)} of {format_size(memory.total_bytes)}."
            f"{gpu_note} To use more, raise docker's --memory or systemd's MemoryMax."
        )


def _pressure_warnings(gpu: Hardware) -> Iterator[str]:
    if gpu.pressure:
        yield (
            f"macOS reports the level '{gpu.pressure}', so only "
            f"{format_size(gpu.available_bytes or 0)} counts as available. Close other programs."
        )


def _wired_limit_warnings(host: Host, gpu: Hardware) -> Iterator[str]:
    """Warn if a Mac's iogpu.wired_limit_mb is dangerously high, or below the default."""
    text = host.run("sysctl", "-n", "iogpu.wired_limit_mb")
    limit_bytes = int(text) * MIB if text.isdigit() else 0
    declared = own_profile(gpu).hardware
    # The shipped profile has the default pool for this memory size. Otherwise assume two thirds.
    default_bytes = (
        declared.memory == gpu.device_bytes and declared.pool
    ) or gpu.device_bytes * 2 // 3
    reset = "Restore the default: sudo sysctl iogpu.wired_limit_mb=0"
    if limit_bytes > RISKY_WIRED_SHARE * gpu.device_bytes:
        left = format_size(max(gpu.device_bytes - limit_bytes, 0))
        yield f"iogpu.wired_limit_mb={text} leaves macOS {left}, which risks a freeze. {reset}"
    elif 0 < limit_bytes < default_bytes:
        default = format_size(default_bytes)
        yield f"iogpu.wired_limit_mb={text} lowers the pool from {default}. {reset}"


def _gtt_warnings(host: Host, gpu: Hardware, idle_gpu_warnings: list[str]) -> Iterator[str]:
    """Warn if the GTT, the part of RAM that an AMD GPU may use, is small.

    `idle_gpu_warnings` are the probe's warnings about a GPU that MLX is not using.
    """
    yield from idle_gpu_warnings
    ram_bytes = host_memory(host).total_bytes
    gtt_bytes = amd.counter(host, Path(gpu.device_id), "gtt_total")
    if gpu.shared and gtt_bytes < SMALL_GTT_SHARE * ram_bytes:
        pages = int(ram_bytes * 0.85) // GIB * GIB // 4096
        yield (
            f"The GPU may use only {format_size(gtt_bytes)} of {format_size(ram_bytes)}. Add "
            f"ttm.pages_limit={pages} to the kernel's command line, and reboot."
        )
