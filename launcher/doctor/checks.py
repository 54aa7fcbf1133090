"""What users would otherwise learn from a crash."""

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

LARGE_SHARE = 0.10  # of the pool, held by one other process
RISKY_WIRED_SHARE = 0.92  # of memory; Apple's own default never passes 0.91
SMALL_GTT_SHARE = 0.70  # of RAM; the kernel's default is one half
PERSONAL_TOPICS = ("other processes", "variables")  # their messages name what the user runs

_ROSETTA = "MLX does not use it. Install an arm64 Python, not one under Rosetta, and reinstall."


@dataclass(frozen=True)
class Check:
    topic: str
    status: str  # ok, warning or error
    message: str


def diagnose(
    host: Host, hardware: Hardware, environ: Mapping[str, str], processes: Mapping[str, int]
) -> list[Check]:
    found = f"{hardware.name} ({hardware.backend.name}), pool {format_size(hardware.pool_bytes)}"
    backend = [
        Check("backend", "error" if w == hardware.mlx_problem else "warning", w)
        for w in hardware.warnings
    ]
    checks = backend or [Check("backend", "ok", found)]
    gpu = hardware.idle_gpu or hardware
    topics = {
        "cgroup": _cgroup(host, gpu),
        "other processes": (
            f"{name} holds {format_size(size)} of the pool. Stop it, or lower the budget."
            for name, size in processes.items()
            if size >= LARGE_SHARE * gpu.pool_bytes
        ),
        "variables": iter(misread_variables(environ) + unknown_variables(environ)),
    }
    if hardware.family == "cpu":
        topics["OpenBLAS"] = iter([] if hardware.openblas else [f"It is missing. {OPENBLAS_FIX}"])
    if hardware.family == "cpu" and host.run("sysctl", "-n", "hw.optional.arm64") == "1":
        topics["Apple GPU"] = iter([_ROSETTA])
    if gpu.family == "m-series":
        topics["wired limit"] = _wired_limit(host, gpu)
        topics["memory pressure"] = _pressure(gpu)
    if gpu.family == "strix-halo":
        topics["GTT"] = _gtt(host, gpu, [] if gpu is hardware else list(gpu.warnings))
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
    """Whether a `launch` that was started from here would fit beside those that run."""
    neighbours, budget_bytes = find_instances(hardware, environ), 0
    if neighbours:
        with suppress(SettingsError):
            planner = replace(Planner.gather(environ=environ, hardware=hardware), sizer=None)
            budget_bytes = planner.plan().budget.bytes
    warnings = overcommitment(neighbours, budget_bytes, hardware.pool_bytes)
    return Check("other launches", *(("warning", warnings[0]) if warnings else ("ok", "fine")))


def large_processes(host: Host, hardware: Hardware) -> dict[str, int]:
    """What each other process holds of the pool."""
    gpu, held = hardware.idle_gpu or hardware, dict[int, int]()
    names = {}
    for process in psutil.process_iter(["name", "memory_info"]):
        names[process.pid] = process.info["name"]
        if gpu.shared:
            rss = getattr(process.info["memory_info"], "rss", 0)
            held[process.pid] = host.footprint(process.pid) or rss
    query = ("--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")
    for line in host.run("nvidia-smi", *query).splitlines():
        pid, _, mib = line.partition(", ")
        if pid.isdigit() and mib.isdigit():
            held[int(pid)] = held.get(int(pid), 0) + int(mib) * MIB
    held.pop(os.getpid(), None)
    return {f"{names.get(pid, 'A process')} (pid {pid})": size for pid, size in held.items()}


def _cgroup(host: Host, gpu: Hardware) -> Iterator[str]:
    memory = host_memory(host)
    if limit := memory.cgroup_limit_bytes:
        unseen = (
            " GPU memory is not charged to it, so it protects nothing: only the budget "
            "(--gpu-memory-utilization-gb) limits what the GPU takes."
            if gpu.family in ("gb10", "strix-halo")
            else ""
        )
        yield (
            f"A cgroup limits memory to {format_size(limit)} of {format_size(memory.total_bytes)}."
            f"{unseen} To use more, raise docker's --memory or systemd's MemoryMax."
        )


def _pressure(gpu: Hardware) -> Iterator[str]:
    if gpu.pressure:
        yield (
            f"macOS reports the level '{gpu.pressure}', so only "
            f"{format_size(gpu.available_bytes or 0)} counts as available. Close other programs."
        )


def _wired_limit(host: Host, gpu: Hardware) -> Iterator[str]:
    text = host.run("sysctl", "-n", "iogpu.wired_limit_mb")
    limit, usual = (int(text) * MIB if text.isdigit() else 0), own_profile(gpu).hardware
    default = (usual.memory == gpu.device_bytes and usual.pool) or gpu.device_bytes * 2 // 3
    reset = "Restore the default: sudo sysctl iogpu.wired_limit_mb=0"
    if limit > RISKY_WIRED_SHARE * gpu.device_bytes:
        left = format_size(max(gpu.device_bytes - limit, 0))
        yield f"iogpu.wired_limit_mb={text} leaves macOS {left}, which risks a freeze. {reset}"
    elif 0 < limit < default:
        yield f"iogpu.wired_limit_mb={text} lowers the pool from {format_size(default)}. {reset}"


def _gtt(host: Host, gpu: Hardware, stranded: list[str]) -> Iterator[str]:
    yield from stranded
    ram, gtt = host_memory(host).total_bytes, amd.counter(host, Path(gpu.device_id), "gtt_total")
    if gpu.shared and gtt < SMALL_GTT_SHARE * ram:
        pages = int(ram * 0.85) // GIB * GIB // 4096
        yield (
            f"The GPU may use only {format_size(gtt)} of {format_size(ram)}. Add "
            f"ttm.pages_limit={pages} to the kernel's command line, and reboot."
        )
