"""An export never turns a server with a key into an open one, or stops its target from starting."""

import subprocess

import pytest

from launcher.errors import SettingsError
from launcher.reports.export import export, export_warnings
from tests.support.plans import plan_for

KEYED = {"server.host": "0.0.0.0", "server.api_key": "hunter2"}
KEY = "a $(key) with 'quotes'"


@pytest.fixture
def run_export(tmp_path):
    """Run an exported command in a shell, where each engine prints its keys and arguments."""
    for name in ("vllm", "vllm-mlx", "mlxcel-server", "mlx_lm.server", "llama-server"):
        program = tmp_path / name
        program.write_text(
            '#!/bin/sh\nprintf "%s|" "vllm=$VLLM_API_KEY" "llama=$LLAMA_API_KEY" "$@"'
        )
        program.chmod(0o755)

    def run(text, **variables):
        environ = {"PATH": str(tmp_path), "GGUF": "model.gguf", **variables}
        return subprocess.run(["/bin/sh", "-c", text], env=environ, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("target", "expected"),
    [("vllm", "vllm="), ("llama.cpp", "llama="), ("mlxcel", "llama="), ("vllm-mlx", "--api-key|")],
)
def test_the_key_goes_by_reference_and_nothing_starts_without_it(run_export, target, expected):
    text = export(plan_for(None, KEYED), target)
    received = run_export(text, LAUNCH_SERVER__API_KEY=KEY).stdout
    assert f"{expected}{KEY}|" in received and "--host|0.0.0.0|" in received
    for variables in ({}, {"LAUNCH_SERVER__API_KEY": ""}):
        refused = run_export(text, **variables)
        assert refused.returncode and not refused.stdout and "API key" in refused.stderr
    assert run_export(export(plan_for(), target)).stdout.startswith("vllm=|llama=|")


def test_the_engines_own_variable_serves_too(run_export):
    text = export(plan_for(None, KEYED), "vllm")
    assert run_export(text, VLLM_API_KEY=KEY).stdout.startswith(f"vllm={KEY}|")


def test_an_engine_without_keys_stays_on_loopback(run_export):
    plan = plan_for(None, KEYED)
    assert "--host|127.0.0.1|" in run_export(export(plan, "mlx-lm")).stdout
    assert "# - server.api_key: it has no API key" in export(plan, "mlx-lm")
    assert "only on loopback" in export_warnings(plan, "mlx-lm")[0]


def test_env_does_not_waive_the_key_that_it_leaves_out():
    text = export(plan_for(None, KEYED | {"server.allow_unauthenticated": True}), "env")
    assert "LAUNCH_SERVER__ALLOW_UNAUTHENTICATED=false" in text


@pytest.mark.parametrize("target", ["llama.cpp", "mlxcel"])
def test_a_key_that_would_become_two_is_refused(target):
    with pytest.raises(SettingsError, match="list of keys"):
        export(plan_for(None, {"server.api_key": "a,long-secret"}), target)


def test_vllm_gets_a_token_budget_only_from_the_user():
    assert "batched-tokens" not in export(plan_for(profile="cuda", hardware=None), "vllm")
    chosen = plan_for(None, {"batch.prefill_step": 8192})
    assert "--max-num-batched-tokens 8192" in export(chosen, "vllm")


def test_mlx_lms_ignored_cache_limit_is_listed(tiny):
    for overrides in ({"kv.bits": 8}, {"model.draft": str(tiny())}):
        text = export(plan_for(None, overrides | {"batch.parallel": 1}), "mlx-lm")
        assert "it ignores --prompt-cache-bytes" in text
    assert "ignores" not in export(plan_for(), "mlx-lm")


@pytest.mark.parametrize("environ", [{}, {"MLX_PTX_CACHE_DIR": "/kernels"}])
def test_no_target_gets_our_compiled_kernels(environ):
    plan = plan_for(profile="cuda", hardware=None, environ=environ)
    assert "MLX_PTX_CACHE_DIR" in plan.environment
    for target in ("env", "vllm", "vllm-mlx", "mlxcel", "mlx-lm", "llama.cpp"):
        assert "MLX_PTX_CACHE_DIR" not in export(plan, target)
