"""Detecting each family of hardware, from scripted files and device facts."""

import pytest

from launcher.hardware import amd
from launcher.hardware.compiler import find_compiler
from launcher.hardware.detect import detect, own_profile, simulate
from launcher.hardware.gauge import make_gauge
from launcher.settings.profiles import load_profile, shipped_profiles
from launcher.settings.sizes import GIB, MIB
from tests.support import machines


@pytest.mark.parametrize(
    ("name", "memory_gib", "working_set", "profile"),
    [
        ("Apple M1 Pro", 16, 12713115648, "m-series-16g"),  # reported
        ("Apple M3 Pro", 36, 30150672384, "m-series-36g"),  # reported
        ("Apple M3 Ultra", 256, 223338299392, "m-series-256g"),  # reported, on an older macOS
        ("Apple M9 Mega", 18, 13 * GIB, "m-series"),  # synthetic
    ],
)
def test_apple_silicon(tmp_path, name, memory_gib, working_set, profile):
    hardware = detect(machines.mac(tmp_path, name, memory_gib, working_set))
    assert (hardware.backend.name, hardware.pool_bytes) == ("metal", working_set)
    assert own_profile(hardware).name == profile


def test_gb10_trusts_available_memory_over_cudas_free_figure(tmp_path):
    hardware = detect(machines.gb10(tmp_path))
    assert (hardware.shared, hardware.available_bytes) == (True, 115 * GIB)
    assert own_profile(hardware).name == "gb10-122g"


@pytest.mark.parametrize(("major", "runs_kernels"), [(7, False), (9, True)])
def test_a_discrete_gpu(tmp_path, major, runs_kernels):
    device = machines.cuda_device("NVIDIA Example", 80 * GIB, 70 * GIB, major)
    hardware = detect(machines.host(tmp_path, device=device))
    assert (hardware.shared, hardware.pool_bytes, hardware.available_bytes) == (
        False,
        80 * GIB,
        70 * GIB,
    )
    assert (own_profile(hardware).name, hardware.runs_kernels) == ("cuda", runs_kernels)


@pytest.mark.parametrize(
    ("vram_mib", "gtt_mib", "total_kib", "pool_mib", "shared", "profile", "stranded"),
    [
        (512, 128087, 131161644, 128087, True, "strix-halo-128g", False),  # reported
        (65536, 63918, 65452552, 65536, False, "strix-halo-128g", False),  # reported
        (98304, 108000, 31 * 2**20, 31 * 1024, True, "strix-halo-128g", True),  # reported
        (512, 31744, 62 * 2**20, 31744, True, "strix-halo-64g", False),  # synthetic
        (512, 15000, 30 * 2**20, 15000, True, "strix-halo", False),  # synthetic
    ],
)
def test_strix_halo_has_one_pool(
    tmp_path, vram_mib, gtt_mib, total_kib, pool_mib, shared, profile, stranded
):
    hardware = detect(machines.strix_halo(tmp_path, vram_mib, gtt_mib, total_kib))
    assert (hardware.backend.name, hardware.pool_bytes, hardware.shared) == (
        "rocm",
        pool_mib * MIB,
        shared,
    )
    assert (own_profile(hardware).name, bool(hardware.warnings)) == (profile, stranded)


def test_a_gpu_that_mlx_cannot_use_is_named(tmp_path):
    hardware = detect(machines.strix_halo(tmp_path / "a", 512, 63968, 131161644, rocm=False))
    assert (hardware.family, hardware.idle_gpu.pool_bytes) == ("strix-halo", 63968 * MIB)
    assert "no ROCm backend" in hardware.warnings[0]
    commands = {"query-gpu": "NVIDIA GB10, [N/A], [N/A], GPU-0"}  # reported
    hardware = detect(machines.host(tmp_path / "b", commands=commands))
    assert (hardware.family, hardware.idle_gpu.family) == ("cpu", "gb10")
    assert "[cuda13]" in hardware.warnings[0]


@pytest.mark.parametrize(("vram_mib", "ram_gib"), [(512, 125), (98304, 31)])
def test_a_strix_halo_plans_for_its_cpu_and_the_ram(tmp_path, vram_mib, ram_gib):
    hardware = detect(machines.strix_halo(tmp_path, vram_mib, 15934, ram_gib * 2**20, rocm=False))
    assert (hardware.backend.name, hardware.pool_bytes) == ("cpu", ram_gib * GIB)
    assert own_profile(hardware).name == "strix-halo-128g"
    on_cpu, *carve_out = hardware.warnings
    assert "runs on the CPU" in on_cpu and "Vulkan" in on_cpu and "export llama.cpp" in on_cpu
    assert ["keeps 96.0" in warning for warning in carve_out] == [True] * (vram_mib > 512)


def test_a_simulated_strix_halo_runs_on_its_cpu():
    hardware = simulate(load_profile("strix-halo-128g"))
    assert (hardware.backend.name, hardware.pool_bytes) == ("cpu", 125 * GIB)
    assert (hardware.idle_gpu.backend.name, hardware.idle_gpu.pool_bytes) == ("rocm", 96 * GIB)


SIBLINGS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 16},{cpu % 16 + 16}"
    for cpu in range(32)
}
V1_QUOTA = {"sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000, "proc/self/cgroup": "2:cpu,cpuacct:/"}


@pytest.mark.parametrize(
    ("affinity", "files", "cores"),
    [
        ("0-31", {"sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        ("0-2,16,20", {}, 4),
        ("0-31", {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ("0-31", V1_QUOTA | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000}, 1),
        ("0-31", V1_QUOTA | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1}, 16),
    ],
)
def test_cores_respect_affinity_and_cgroups(tmp_path, affinity, files, cores):
    status = {"proc/self/status": f"Cpus_allowed: ff\nCpus_allowed_list:\t{affinity}"}
    assert detect(machines.host(tmp_path, SIBLINGS | status | files)).cpu_cores == cores


@pytest.mark.parametrize(
    ("name", "macros", "problem"),
    [
        ("true", "__GNUC__ 12,__AVX2__ 1,__EMPTY__", None),
        ("no-such-g++", "", "apt install g++"),
        ("true", "__GNUC__ 9,__AVX2__ 1", "g++ 11 or later"),
        ("true", "__GNUC__ 12", "AVX2 or NEON"),
    ],
)
def test_what_the_cpu_kernels_lack_is_named(tmp_path, monkeypatch, name, macros, problem):
    monkeypatch.setenv("CXX", name)
    output = "\n".join(f"#define {macro}" for macro in macros.split(",") if macro)
    compiler = find_compiler(machines.host(tmp_path, commands={"-dM": output}))
    assert bool(compiler.path) == (problem is None)
    assert problem in compiler.problem if problem else compiler.problem is None


V1 = "sys/fs/cgroup/memory"
V2 = "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("membership", "files", "pool_gib", "available_gib"),
    [  # synthetic
        (
            "0::/a/b",
            {
                f"{V2}/a/b/memory.max": "max",
                f"{V2}/a/memory.max": 8 * GIB,
                f"{V2}/a/memory.current": 5 * GIB,
                f"{V2}/a/memory.stat": f"anon 1\ninactive_file {2 * GIB}",
            },
            8,
            5,
        ),
        ("0::/not/mounted", {f"{V2}/memory.max": 4 * GIB}, 4, 4),
        (
            "4:memory:/a\n0::/",
            {
                f"{V1}/a/memory.limit_in_bytes": 6 * GIB,
                f"{V1}/a/memory.usage_in_bytes": 3 * GIB,
                f"{V1}/a/memory.stat": f"total_inactive_file {GIB}",
            },
            6,
            4,
        ),
        ("4:memory:/a", {f"{V1}/a/memory.stat": f"hierarchical_memory_limit {2 * GIB}"}, 2, 2),
        ("4:memory:/", {f"{V1}/memory.limit_in_bytes": 9223372036854771712}, 32, 20),
    ],
)
def test_cgroup_limits(tmp_path, membership, files, pool_gib, available_gib):
    host = machines.host(
        tmp_path, {"proc/self/cgroup": membership, **files}, available_kib=20 * 2**20
    )
    hardware = detect(host)
    assert (hardware.pool_bytes, hardware.available_bytes) == (pool_gib * GIB, available_gib * GIB)


def test_the_strix_halo_footprint_counts_each_client_once(tmp_path):
    info = "drm-client-id:\t7\ndrm-memory-gtt:\t2048 KiB\ndrm-memory-vram:\t1024 KiB"  # synthetic
    files = {
        "proc/99999999/fdinfo/3": info,
        "proc/99999999/fdinfo/4": info,
        "proc/99999999/fdinfo/0": "pos:\t0",
    }
    host = machines.strix_halo(tmp_path, 512, 63968, 131161644, files=files)
    assert amd.charged_bytes(host, [99999999]) == 3 * MIB
    assert make_gauge(detect(host), host)([99999999]).footprint_bytes == 3 * MIB


@pytest.mark.parametrize("profile", shipped_profiles().values(), ids=lambda profile: profile.name)
def test_each_tuned_number_has_its_reason(profile):
    assert simulate(profile).pool_bytes
    assert profile.header.basis == ("measured" if profile.name in ("cpu", "cuda") else "reported")
    names = {key.partition(".")[2] for key in profile.layer}
    lines = [line for line in profile.path.read_text().splitlines() if line.split(" ")[0] in names]
    assert len(lines) == len(names)
    assert all(" # " in line for line in lines)
