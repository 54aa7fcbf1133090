"""Find the probe that recognises this machine, and the profile that suits it."""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.errors import Problem, SettingsError
from launcher.hardware import amd, apple, cpu, macos, nvidia
from launcher.hardware.chips import is_listed, with_bandwidth
from launcher.hardware.machine import Hardware, Host
from launcher.settings.profiles import DeclaredHardware, Profile, shipped_profiles
from launcher.settings.sizes import format_size

SIZE_TOLERANCE = 0.06  # firmware and the kernel keep a few percent of the installed memory

_INSTALL = "Install one: pip install 'mlx[cpu]', or [cuda13] or [cuda12] for an NVIDIA GPU."
_CUDA_FIX = "pip uninstall mlx-cpu, then pip install 'mlx[cuda13]' (driver 580 or later)."


def this_host(device: Mapping[str, Any]) -> Host:
    """Return the real machine as a Host. `device` is what `mx.device_info()` reported."""
    system = (macos.sysctl, macos.phys_footprint) if sys.platform == "darwin" else ()
    return Host(Path("/"), device, _run_command, *system)


def detect(host: Host) -> Hardware:
    """Return the GPU that MLX runs on, or else the CPU, with a warning about any unused GPU."""
    for probe in (apple.probe, nvidia.probe, amd.probe):
        if usable_gpu := probe(host):
            return usable_gpu
    hardware = cpu.probe(host)
    if gpu := nvidia.probe_driver(host):
        warning = f"MLX cannot use the {gpu.name}, so it runs on CPU. {_CUDA_FIX}"
        hardware = replace(hardware, idle_gpu=gpu, warnings=(warning,))
    elif gpu := amd.probe_driver(host):
        hardware = replace(amd.on_cpu(hardware, gpu), warnings=amd.cpu_warnings(host, gpu))
    if error := host.device.get("error"):
        problem = f"MLX has no working backend ({error}). {_INSTALL}"
        hardware = replace(hardware, mlx_problem=problem, warnings=(problem, *hardware.warnings))
    return hardware


def own_profile(hardware: Hardware) -> Profile:
    """Return the shipped profile for this family and memory size, or else the family's."""
    size_bytes = hardware.installed_bytes or hardware.device_bytes
    profiles = shipped_profiles()
    for name, profile in profiles.items():
        nominal_gib = name.removeprefix(f"{hardware.family}-").removesuffix("g")
        if (
            nominal_gib.isdigit()
            and abs(size_bytes / (int(nominal_gib) * 2**30) - 1) <= SIZE_TOLERANCE
        ):
            return profile
    return profiles[hardware.family]


def simulate(profile: Profile) -> Hardware:
    """Return the machine that a profile declares."""
    declared = profile.hardware
    if not declared.family or not declared.memory:
        missing = "memory" if declared.family else "family"
        message = f"{missing} is missing. Declare the machine, or use `extends`."
        raise SettingsError(Problem(profile.name, "hardware", message))
    if declared.pool and declared.pool > declared.memory:
        message = f"it is more than hardware.memory, {format_size(declared.memory)}. Lower it."
        raise SettingsError(Problem(profile.name, "hardware.pool", message))
    hardware = Hardware(
        family=declared.family,
        name=declared.name or declared.family,
        device_bytes=declared.memory,
        pool_bytes=declared.pool or declared.memory,
        pool_basis=f"[hardware] of {profile.name}",
        shared=declared.family != "cuda",
        simulated=True,
    )
    if declared.family == "strix-halo":  # as with released MLX, which cannot use its GPU
        gpu = replace(hardware, device_bytes=hardware.pool_bytes)
        hardware = amd.on_cpu(replace(hardware, pool_bytes=declared.memory), gpu)
        hardware = replace(hardware, cpu_cores=amd.CPU_CORES)
    return with_bandwidth(hardware, declared.bandwidth, profile.name)


def with_profile_bandwidth(hardware: Hardware, profile: Profile) -> Hardware:
    """Give a real machine whose chip is not listed the GB/s that a user's own profile declares."""
    own = [ancestor.header.hardware for ancestor in profile.chain if not ancestor.shipped]
    stated = [declared.bandwidth for declared in own if isinstance(declared.bandwidth, float)]
    is_for_it = profile.hardware.family in (None, hardware.family)
    if stated and is_for_it and not is_listed(hardware):
        return replace(hardware, bandwidth=stated[-1])
    return hardware


def declare(hardware: Hardware) -> DeclaredHardware:
    """Return the [hardware] table that simulates this machine."""
    gpu = hardware.idle_gpu if hardware.family == "strix-halo" else None
    pool_bytes = min((gpu or hardware).pool_bytes, hardware.device_bytes)
    sizes = {"memory": hardware.device_bytes, "pool": pool_bytes}
    return DeclaredHardware.model_validate(
        {"family": hardware.family, "name": hardware.name, "bandwidth": hardware.bandwidth, **sizes}
    )


def _run_command(*command: str) -> str:
    """Return a command's output, or an empty string if it fails."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout.strip()
