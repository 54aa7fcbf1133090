"""Exporting a plan as another engine's command line."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from launcher.hardware.detect import detect, own_profile
from launcher.planner import Planner
from launcher.reports.export import export, export_warnings
from launcher.settings.sizes import GIB
from launcher.tuning.servers import free_ports
from tests.support import machines
from tests.support.commands import environment, eventually
from tests.support.plans import plan_for


def words(text):
    return shlex.split(text.replace("\\\n", ""), comments=True)


def test_each_engine_gets_its_own_fraction_base_and_units():
    overrides = {
        "memory.budget_gib": 32,
        "prompt_cache.limit": "2G",
        "allocator.cache_limit": "1GB",
    }
    plan = plan_for(None, overrides, profile="m-series-64g", hardware=None)
    vllm, vllm_mlx, mlxcel = (
        " ".join(words(export(plan, target))) for target in ("vllm", "vllm-mlx", "mlxcel")
    )
    assert "--gpu-memory-utilization 0.5 " in vllm
    assert "--gpu-memory-utilization 0.6172 " in vllm_mlx
    assert "--cache-memory-mb 2048" in vllm_mlx
    assert vllm_mlx.startswith("MLX_BUFFER_CACHE_LIMIT=1000000000 vllm-mlx serve")
    assert mlxcel.startswith(f"MLXCEL_MEMORY_LIMIT={32 * GIB} MLXCEL_WIRED_LIMIT={32 * GIB}")
    assert "# - memory.host_reserve (4.00 GiB)" in export(plan, "vllm")


def test_strix_halo_exports_its_gpu_although_mlx_runs_on_cpu(tmp_path):
    hardware = detect(machines.strix_halo(tmp_path, 512, 98304, 131161644, rocm=False))
    plan = Planner(hardware, own_profile(hardware), (), {}, None).on(hardware.idle_gpu).plan()
    assert (plan.profile, plan.budget.bytes) == ("strix-halo-128g", 88 * GIB)
    assert "--gpu-memory-utilization 0.9166" in export(plan, "vllm")
    assert "Vulkan" in export(plan, "llama.cpp")


def test_env_makes_the_same_plan_again_and_text_stays_text(tiny, tmp_path):
    folder = tmp_path / "it's $(false) `x`"
    folder.symlink_to(tiny())
    plan = plan_for(folder, {"batch.parallel": 3, "server.cors_origins": "http://a,http://b"})
    script = f"{export(plan, 'env')}\nenv -0"
    printed = subprocess.run(["sh", "-c", script], capture_output=True, text=True, env={}).stdout
    variables = dict(pair.split("=", 1) for pair in printed.split("\0") if pair)
    again = plan_for(environ=variables)
    assert again.settings == plan.settings
    assert again.model.shortfall is None


def test_what_a_target_loses_is_listed():
    plan = plan_for(None, {"model.dtype": "float16", "kv.bits": 8})
    assert "--dtype float16" in export(plan, "vllm")
    assert "# - model.dtype (float16)" in export(plan, "mlx-lm")
    assert "it does not batch" in export(plan, "mlx-lm")


def test_exporting_an_mlx_format_model_to_vllm_warns(tiny):
    unsized = plan_for(profile="gb10", hardware=None)
    for plan in (plan_for(tiny(bits=4)), plan_for(tiny("moe")), unsized):
        assert "which vLLM cannot read" in export_warnings(plan, "vllm")[0]
        assert not export_warnings(plan, "mlx-lm")
    assert not export_warnings(plan_for(tiny()), "vllm")


def test_lookup_tokens_is_listed_as_lost_only_if_the_user_set_it():
    assert "lookup_tokens (4)" in export(plan_for(None, {"model.lookup_tokens": 4}), "mlx-lm")
    assert "lookup" not in export(plan_for(), "mlx-lm")


def test_no_target_prints_the_key():
    plan = plan_for(None, {"server.api_key": "hunter2"})
    for target in ("env", "vllm", "vllm-mlx", "mlxcel", "mlx-lm", "llama.cpp"):
        assert "hunter2" not in export(plan, target)


def test_llama_cpp_gets_a_prompt_cache_only_from_what_its_context_leaves(tiny):
    def exported(overrides):
        plan = plan_for(tiny(max_position_embeddings=2**22), {"memory.budget_gib": 2, **overrides})
        return " ".join(words(export(plan, "llama.cpp")))

    short = exported({"kv.max_context": 1000, "kv.bits": 8})
    assert "--fit-target 14336 " in short
    assert "--ctx-size 1000 --cache-type-k q8_0 --cache-type-v q8_0 --cache-ram 409 " in short
    assert "--cache-ram 0 " in exported({})
    assert "# - kv.bits (2)" in export(plan_for(None, {"kv.bits": 2}), "llama.cpp")


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")
@pytest.mark.parametrize(
    "overrides", [{"kv.bits": 8}, {"kv.bits": 4, "prompt_cache.enabled": False}]
)
def test_llama_server_takes_the_command(tiny, overrides):
    """llama-server checks each flag and value in order, and --help ends it before any load."""
    text = export(plan_for(tiny(), overrides), "llama.cpp")
    done = subprocess.run(
        ["sh", "-c", f"GGUF=model.gguf\n{text} --help"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    flags = {word for word in words(text) if word.startswith("--")}
    assert flags <= set(re.findall(r"--[\w-]+", done.stdout))


def test_the_mlx_lm_command_runs(tiny):
    (port,) = free_ports(1)
    text = export(plan_for(tiny(), {"server.port": port, "prompt_cache.enabled": False}), "mlx-lm")
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    process = subprocess.Popen(
        ["env", *words(text)], env=environment({"PATH": path}), stderr=subprocess.DEVNULL
    )

    def complete():
        assert process.poll() is None
        try:
            body = {"prompt": "hi", "max_tokens": 3}
            return httpx.post(
                f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=60
            ).json()
        except httpx.ConnectError:
            return None

    try:
        assert eventually(complete)["usage"]["completion_tokens"] == 3
    finally:
        process.kill()
        process.wait()
