"""Each setting is observed by what a running engine does, never by reading the plan back."""

import json
import pickle
import subprocess
import sys
from collections import Counter
from ctypes.util import find_library
from dataclasses import replace
from itertools import count
from pathlib import Path

import mlx.core as mx
import pytest

from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.errors import LaunchError
from launcher.hardware.gauge import Reading
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.sizes import GIB, MIB
from tests.engine.test_parity import assert_same
from tests.support import cuda_emulator
from tests.support.commands import ROOT, environment
from tests.support.models import write_model
from tests.support.plans import (
    MACHINE,
    chunks_of,
    plan_for,
    rows_of,
    run,
    start,
    watch,
    with_kernels,
)

WIDE = {"num_hidden_layers": 4, "num_key_value_heads": 4, "head_dim": 128}  # 4 MiB a page
PLAIN = {"batch.prefill_step": 63, "model.lookup_tokens": 0}  # and quick to start
ON_A_MAC = {"profile": "m-series-16g", "hardware": None}


def asks(number, length=40, max_tokens=6):
    return [
        Request(n, [n + 1] * length, max_tokens, SamplingParams(logprobs=0)) for n in range(number)
    ]


def engine_with(model, setting, **machine):
    engine, _ = start(plan_for(model, PLAIN | setting, **machine))
    engine.clock = lambda: 0.0  # so that speculation never loses
    return engine


def steps_of(model, setting, requests, every=0):
    engine = engine_with(model, setting)
    steps = watch(engine)
    run(engine, requests, every)
    return steps


def max_decoding(tiny, setting):
    return max(len(rows_of(step)) for step in steps_of(tiny(**WIDE), setting, asks(6, 5)))


def max_prefilling(tiny, setting):
    return max(len(chunks_of(step)) for step in steps_of(tiny(), setting, asks(6, 5)))


def largest_chunk(tiny, setting):
    return max(sum(chunks_of(step)) for step in steps_of(tiny(), setting, asks(1, 200)))


def largest_chunk_beside_a_decode(tiny, setting):
    steps = steps_of(tiny(), setting, [*asks(1, 2, 30), Request(9, [9] * 200, 1)], every=2)
    return max(sum(chunks_of(step)) for step in steps)


def serves_2000_tokens(tiny, setting):
    engine = engine_with(tiny(**WIDE), setting)
    engine.add(Request(0, [1] * 5, 1995))
    return not engine.step()[0].failure


def under_pressure(tiny, setting):
    """Send a request while 2 GiB is available. Return "served", or the seconds until it failed."""
    available = [12 * GIB]
    engine, _ = start(plan_for(tiny(), setting), lambda: Reading(None, available[0]))
    clock = count(10**9)
    engine.clock = clock.__next__
    available[0] = 2 * GIB
    engine.add(Request(0, [1], 1))
    while not (outputs := engine.step()):
        pass
    return "served" if outputs[0].token else (next(clock) - 10**9) // 100 * 100


def wired_bytes(tiny, setting):
    asked = [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx, "set_wired_limit", asked.append)  # only Metal has it
        engine_with(tiny(), setting, **ON_A_MAC)
    return asked[-1]


def keeps_buffers(tiny, setting):
    run(engine_with(tiny(), setting), asks(1))
    return mx.get_cache_memory() > 0


def cache_clears(tiny, setting):
    engine = engine_with(tiny(), setting)
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx, "clear_cache", lambda: calls.append(1))
        run(engine, asks(1, max_tokens=40))
    return len(calls)


def mib_held_after(requests):
    """Return an observer of the MiB, beyond the weights, that remain after `requests`."""

    def observe(tiny, setting):
        engine = engine_with(tiny(**WIDE), setting)
        run(engine, requests)
        return round((mx.get_active_memory() - engine.executor.allocator.weights_bytes) / MIB, 1)

    return observe


def remembers_the_middle(tiny, setting):
    engine = engine_with(tiny(), {"prompt_cache.enabled": False, **setting})
    prompts = [[1] * 10 + [middle] * 10 + [2] * 80 for middle in (3, 4)]
    outputs = run(
        engine,
        [Request(n, tokens, 1, SamplingParams(logprobs=0)) for n, tokens in enumerate(prompts)],
    )
    return outputs[0][0].token.logprob != pytest.approx(outputs[1][0].token.logprob, abs=1e-6)


def max_tokens_with_a_draft(tiny, setting):
    engine = engine_with(tiny(), {"model.draft": str(tiny()), **setting})
    engine.add(*asks(1, max_tokens=30))
    return max(len(engine.step()) for _ in range(7))


def max_tokens_with_lookup(tiny, setting):
    engine = engine_with(tiny(), setting)
    engine.add(Request(0, [5] * 9 + [6] + [5] * 30, 60, SamplingParams(logit_bias={5: 100})))
    return max(len(engine.step()) for _ in range(7))


def weight_kib(tiny, setting):
    engine = engine_with(tiny(), setting)
    return sum(array.nbytes for array in engine.executor.runner.model.lm_head.values()) // 1024


def runs_ahead(tiny, setting):
    """Return whether a second step was launched before the first token was read."""
    engine = engine_with(tiny(), setting, **ON_A_MAC)
    steps = watch(engine)
    engine.add(*asks(1))
    while not engine.step():
        pass
    return len(steps) > 1


# By key: a function that observes the setting's effect, and its result for each value.
EFFECTS = {
    "memory.utilization": (serves_2000_tokens, {0.02: False, 0.5: True}),
    "memory.budget_gib": (serves_2000_tokens, {0.316: False, 1: True}),
    "memory.host_reserve": (under_pressure, {"1GiB": "served", "3GiB": 0}),
    "memory.max_wait": (
        lambda tiny, setting: under_pressure(tiny, {"memory.host_reserve": "3GiB", **setting}),
        {10: 0, 210: 200},
    ),
    "memory.wired_limit": (wired_bytes, {0: 0, "2GiB": 2 * GIB}),
    "allocator.cache_limit": (keeps_buffers, {0: False, "64MiB": True}),
    "allocator.clear_interval": (cache_clears, {0: 0, 8: 5}),
    "batch.enabled": (max_decoding, {False: 1, True: 6}),
    "batch.parallel": (max_decoding, {2: 2, 5: 5}),
    "batch.max_prefill": (max_prefilling, {1: 1, 3: 3}),
    "batch.prefill_step": (largest_chunk, {32: 32, 150: 150}),
    "batch.mixed_prefill_step": (largest_chunk_beside_a_decode, {16: 16, 48: 48}),
    "kv.max_context": (serves_2000_tokens, {1999: False, 2000: True}),
    "kv.budget": (max_decoding, {"9MiB": 2, "17MiB": 4}),
    "kv.max_size": (remembers_the_middle, {32: False, 200: True}),
    "kv.bits": (mib_held_after(asks(1)), {8: 1.1, 4: 0.6, "none": 4}),
    "prompt_cache.enabled": (mib_held_after(asks(3)), {False: 0, True: 12}),
    "prompt_cache.limit": (mib_held_after(asks(3)), {"5MiB": 4, "9MiB": 8}),
    "model.draft_tokens": (max_tokens_with_a_draft, {1: 2, 5: 6}),
    "model.lookup_tokens": (max_tokens_with_lookup, {0: 1, 3: 4, 7: 8}),
    "model.dtype": (weight_kib, {"float16": 40, "float32": 80}),
    "fast.overlap": (runs_ahead, {False: False, True: True}),
}


@pytest.mark.parametrize("key", EFFECTS)
def test_the_effect_of(tiny, key):
    observe, expected = EFFECTS[key]
    assert {value: observe(tiny, {key: value}) for value in expected} == expected


def test_a_draft_model_gives_several_tokens_at_once(tiny):
    assert [
        max_tokens_with_a_draft(tiny, setting) for setting in ({"model.draft": "none"}, {})
    ] == [1, 4]


def test_the_model_is_the_one_named(tiny):
    (request,) = asks(1)
    for folder in (tiny(seed=0), tiny(seed=1)):
        assert_same(folder, request, run(engine_with(folder, {}), [request])[0])


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    config = json.loads((write_model(tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_file": "own.py"}))
    (tmp_path / "own.py").write_text(
        f"from mlx_lm.models.llama import *\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
    )
    with pytest.raises(LaunchError, match="--trust-remote-code"):
        engine_with(tmp_path, {})
    assert not (tmp_path / "ran").exists()
    plan = plan_for(tmp_path, {"model.trust_remote_code": True})
    (tmp_path / "ran").unlink()
    start(plan)
    assert (tmp_path / "ran").exists()


# By key: a value, and the variable that it must set for MLX.
VARIABLES = {
    "mlx.max_ops_per_buffer": (7, "MLX_MAX_OPS_PER_BUFFER=7"),
    "mlx.max_mb_per_buffer": (9, "MLX_MAX_MB_PER_BUFFER=9"),
    "cuda.graphs": (True, "MLX_USE_CUDA_GRAPHS=1"),
    "cuda.graph_cache_size": (11, "MLX_CUDA_GRAPH_CACHE_SIZE=11"),
    "cuda.attention_cache_size": (13, "MLX_CUDA_SDPA_CACHE_SIZE=13"),
}


def in_a_new_process(plan, script):
    """Run `script` in a process that is prepared as an engine's is, and return its output."""
    prepare = (
        "import pickle, sys; from launcher.engine.core.process_setup import prepare_process;"
        "prepare_process(pickle.load(sys.stdin.buffer));"
    )
    command = [sys.executable, "-c", prepare + script]
    config = pickle.dumps(EngineConfig.from_plan(plan))
    return subprocess.check_output(command, input=config, env=environment()).decode()


def test_what_only_a_gpu_shows_reaches_the_variables_that_mlx_reads(tiny, tmp_path):
    settings = {key: value for key, (value, _) in VARIABLES.items()}
    environ = {"MLX_PTX_CACHE_DIR": str(tmp_path)}
    plan = plan_for(tiny(), settings, profile="cuda", hardware=None, environ=environ)
    seen = in_a_new_process(plan, "import os; os.system('env')").splitlines()
    assert {line for _, line in VARIABLES.values()} <= set(seen)


@pytest.mark.parametrize("key", VARIABLES)
def test_the_installed_mlx_knows_each_variable(key):
    """MLX's header names those of every GPU. The others are only in a CUDA build's library."""
    if key.startswith("cuda.") and not mx.cuda.is_available():
        pytest.skip("needs a CUDA build of MLX")
    package = Path(mx.__file__).parent
    files = [package / "include/mlx/utils.h", *package.glob("lib/libmlx.*")]
    name = VARIABLES[key][1].partition("=")[0].encode()
    assert any(name in path.read_bytes() for path in files)


@pytest.mark.skipif(not find_library("openblas"), reason="needs OpenBLAS")
@pytest.mark.parametrize("on", [False, True])
def test_openblas_is_what_mlx_finds(tiny, on):
    plan = plan_for(
        tiny(), {"fast.openblas": on}, hardware=replace(MACHINE, openblas=find_library("openblas"))
    )
    script = "import ctypes; print(hasattr(ctypes.CDLL(None), 'openblas_get_config'))"
    assert in_a_new_process(plan, script).strip() == str(on)


def launches_in_a_step(tiny, **changes):
    """Count a decode step's kernel launches by last header, and its graph launches as `graph`."""
    model = tiny(dtype="bfloat16", bits=4, num_hidden_layers=1)
    launches = Counter()
    engine, _ = start(
        with_kernels(plan_for(model, {"batch.parallel": 1, "batch.prefill_step": 4}), **changes)
    )
    engine.overlap = False
    engine.add(*asks(1, 2))
    engine.step()
    run_kernel = cuda_emulator.run
    run_graph = cuda_emulator.Graph.launch

    def counting(kernel, *arguments):
        launches[kernel.headers[-1].stem] += 1
        run_kernel(kernel, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_emulator, "run", counting)
        patch.setattr(
            cuda_emulator.Graph,
            "launch",
            lambda graph: (launches.update(["graph"]), run_graph(graph)),
        )
        engine.step()
    return launches


@pytest.mark.cuda
@pytest.mark.skipif(sys.platform != "linux" or mx.cuda.is_available(), reason="needs the emulator")
def test_each_fast_path_changes_what_is_launched(tiny, monkeypatch):
    cuda_emulator.install(monkeypatch.setattr)
    usual = launches_in_a_step(tiny)
    assert usual["graph"] == 1 and usual["attention"] and usual["linear"]
    assert not launches_in_a_step(tiny, compiled_decode=False)["graph"]
    assert launches_in_a_step(tiny, fused_blocks=False).total() > usual.total()
    assert launches_in_a_step(tiny, fused_projections=False)["linear"] > usual["linear"]
    assert not launches_in_a_step(tiny, paged_attention=False)["attention"]
    plain = {"fused_projections": False, "compiled_decode": False}
    assert not launches_in_a_step(tiny, linear_kernels=False, **plain)["linear"]


# The settings that neither EFFECTS nor VARIABLES covers, by the file whose tests observe them.
OBSERVED_IN = {
    "engine/test_setting_effects.py": [
        *("model.name", "model.draft", "model.trust_remote_code", "fast.openblas"),
        *("fast.linear_kernels", "fast.fused_projections", "fast.paged_attention"),
        *("fast.fused_blocks", "fast.compiled_decode"),
    ],
    "engine/test_draft_heads.py": ["model.mtp"],
    "planning/test_vision_plans.py": ["media.vision", "media.max_pixels"],
    "engine/test_cuda_sampler.py": ["fast.fused_sampling"],
    "cli/test_pull.py": ["model.revision"],
    "planning/test_pooling_plans.py": ["model.task"],
    "engine/test_cpu_backend.py": ["fast.cpu_kernels", "fast.cpu_threads"],
    "engine/test_lora.py": ["model.adapter"],
    "server/test_defaults.py": [
        *(key for key in DECLARATIONS if key.startswith("defaults.")),
        "model.chat_template",
    ],
    "server/test_models.py": ["model.idle_timeout"],
    "server/test_disk_cache.py": ["prompt_cache.disk", "prompt_cache.dir"],
    "server/test_faults.py": ["batch.max_queue", "server.stall_timeout"],
    "server/test_access.py": ["server.api_key", "server.cors_origins", "server.host"],
    "server/test_images.py": ["media.max_images", "media.decode_memory", "media.allowed_hosts"],
    "server/test_origins.py": ["server.allowed_hosts"],
    "server/test_settings.py": [
        *("server.allow_unauthenticated", "server.max_body", "server.queue_memory"),
        *("server.upload_timeout", "server.drain_timeout", "server.grammar_memory"),
    ],
    "support/commands.py": ["server.port"],
    "support/cluster.py": ["cluster.nodes", "cluster.rank"],
    "cluster/test_same_answer.py": ["cluster.split"],
    "cluster/test_driver_engine.py": ["cluster.batches"],
    "cluster/test_rendezvous.py": ["cluster.key", "cluster.link_port"],
    "cluster/test_process_group.py": ["cluster.transport"],
    "cluster/test_failures.py": ["cluster.timeout"],
}


def test_no_setting_goes_unobserved():
    listed = {key for keys in OBSERVED_IN.values() for key in keys}
    assert DECLARATIONS.keys() - {*EFFECTS, *VARIABLES} == listed
    for file, keys in OBSERVED_IN.items():
        source = (ROOT / "tests" / file).read_text()
        for key in keys:
            spellings = [key.partition(".")[2], *DECLARATIONS[key].flags]
            assert any(spelling in source for spelling in spellings), f"{file} never sets {key}"
