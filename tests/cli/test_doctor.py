"""The checks of `launch doctor`, on simulated machines."""

from dataclasses import replace

import pytest

from launcher.doctor.checks import diagnose, large_processes
from launcher.hardware.detect import detect
from launcher.settings.sizes import GIB
from tests.support import machines


def findings(host, environ=None, processes=None, openblas="libopenblas.so.0"):
    """Return the messages of all warnings and errors, one to a line."""
    checks = diagnose(
        host, replace(detect(host), openblas=openblas), environ or {}, processes or {}
    )
    return "\n".join(check.message for check in checks if check.status != "ok")


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("0", ""), ("57344", ""), ("20000", "lowers the pool"), ("64000", "risks a freeze")],
)
def test_the_wired_limit(tmp_path, limit, cause):
    messages = findings(
        machines.mac(tmp_path, "Apple M5 Pro", 64, 55662788608, commands={"iogpu": limit})
    )
    assert cause in messages
    assert ("sudo sysctl iogpu.wired_limit_mb=0" in messages) == bool(cause) == bool(messages)


def test_strix_halo(tmp_path):
    assert "ttm.pages_limit=27787264" in findings(
        machines.strix_halo(tmp_path, 512, 63968, 131161644)
    )
    messages = findings(machines.strix_halo(tmp_path, 98304, 108000, 31 * 2**20, rocm=False))
    assert "stranded" in messages
    assert "runs on the CPU" in messages and "UMA Frame Buffer Size" in messages


@pytest.mark.linux
def test_a_missing_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-g++")
    assert "apt install g++" in findings(machines.host(tmp_path))


def test_a_cgroup_does_not_limit_a_gb10s_gpu_memory(tmp_path):
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 8 * GIB}
    assert "protects nothing" in findings(machines.gb10(tmp_path, files=files))


def test_other_processes_openblas_and_variables(tmp_path):
    host = machines.host(tmp_path)
    assert findings(host, processes={"editor (pid 5)": GIB}) == ""
    assert "trainer (pid 7) holds 9.00 GiB" in findings(
        host, processes={"trainer (pid 7)": 9 * GIB}
    )
    assert "libopenblas0" in findings(host, openblas=None)
    messages = findings(
        host,
        {
            "MLX_USE_CUDA_GRAPHS": "true",
            "LAUNCH_BATCH_PARALLEL": "2",
            "MLX_MAX_OPS_PER_BUFFER": "x",
        },
    )
    for part in (
        "MLX_USE_CUDA_GRAPHS=true as 0",
        "Did you mean LAUNCH_BATCH__PARALLEL?",
        "'x' is not valid",
    ):
        assert part in messages


def test_a_discrete_gpu_counts_only_device_memory(tmp_path):
    device = machines.cuda_device("NVIDIA Example", 24 * GIB, 4 * GIB)
    host = machines.host(
        tmp_path, device=device, commands={"compute-apps": "99999999, 20480\n7, [N/A]"}
    )
    assert large_processes(host, detect(host)) == {"A process (pid 99999999)": 20 * GIB}
