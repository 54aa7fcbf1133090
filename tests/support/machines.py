"""Other machines, as files and device facts. Each says whether it was reported or is synthetic."""

from dataclasses import replace

from launcher.hardware.machine import Host
from launcher.settings.sizes import GIB, MIB


def host(root, files=None, device=None, commands=None, total_kib=32 * 2**20, available_kib=None):
    """Write a Linux machine's files under `root`. `commands` maps a word to a command's output."""
    meminfo = f"MemTotal: {total_kib} kB\nMemFree: {total_kib // 3} kB\n"
    meminfo += f"MemAvailable: {available_kib or total_kib * 9 // 10} kB\n"
    for name, text in {"proc/meminfo": meminfo, **(files or {})}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")

    def run(*command):
        return next(
            (out for word, out in (commands or {}).items() if word in " ".join(command)), ""
        )

    return Host(root, device or {"device_name": "CPU", "architecture": "x86_64"}, run)


def mac_device(name, memory_gib, working_set):
    device = {"device_name": name, "architecture": "applegpu_g16s", "memory_size": memory_gib * GIB}
    return device | {"max_recommended_working_set_size": working_set}


def mac_sysctls(memory_gib, level=1, free=0.02, files=0.35, anonymous=0.44, purgeable=0.02):
    """Return synthetic sysctls of a Mac that has been up for days.

    The arguments are fractions of its memory, and the rest is wired.
    """
    shares = {"free": free, "purgeable": purgeable}
    shares |= {"pageable_external": files, "pageable_internal": anonymous}
    pages = memory_gib * GIB // 16384
    return {
        "hw.memsize": memory_gib * GIB,
        "vm.pagesize": 16384,
        "kern.memorystatus_vm_pressure_level": level,
        **{f"vm.page_{name}_count": round(share * pages) for name, share in shares.items()},
    }


def mac(root, name, memory_gib, working_set, sysctls=None, **more):
    """Return a Mac. The working sets that tests pass in are reported ones."""
    machine = host(root, device=mac_device(name, memory_gib, working_set), **more)
    return replace(machine, sysctl=(sysctls or mac_sysctls(memory_gib)).__getitem__)


def cuda_device(name, total_bytes, free_bytes, major=9):
    """Return synthetic device facts, with the keys that MLX's source gives."""
    device = {"device_name": name, "architecture": f"sm_{major}0", "uuid": "GPU-0"}
    return device | {
        "compute_capability_major": major,
        "total_memory": total_bytes,
        "free_memory": free_bytes,
    }


def gb10(root, free_gib=41, available_gib=115, **more):
    """Return a GB10, whose MemTotal is reported. CUDA's free memory leaves out the page cache."""
    device = cuda_device("NVIDIA GB10", 127600748 * 1024, free_gib * GIB, major=12)
    return host(
        root, device=device, total_kib=127600748, available_kib=available_gib * 2**20, **more
    )


def strix_halo(root, vram_mib, gtt_mib, total_kib, rocm=True, files=None):
    card = {"vendor": "0x1002", "device": "0x1586", "mem_info_vram_used": 100 * MIB}
    card |= {"mem_info_vram_total": vram_mib * MIB, "mem_info_gtt_total": gtt_mib * MIB}
    files = {f"sys/class/drm/card1/device/{name}": text for name, text in card.items()} | (
        files or {}
    )
    device = {"device_name": "AMD Radeon Graphics", "architecture": "gfx1151"} if rocm else None
    return host(root, files, device, total_kib=total_kib)
