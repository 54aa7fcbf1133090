"""Pooling models on the CUDA kernels: on the GPU if there is one, else emulated."""

from dataclasses import replace

import numpy as np
import pytest

from launcher.hardware import machine
from tests.support.cuda import device  # noqa: F401
from tests.support.plans import plan_for, with_kernels
from tests.support.pooling import drain, pooling_request, start_pooling, vectors_of
from tests.support.pooling_models import write_embedder

pytestmark = pytest.mark.cuda


def vectors(engine):
    engine.add(pooling_request(0, [3, 5, 9], dimensions=48))
    return vectors_of(drain(engine)[0], 48)


@pytest.mark.slow_unless("bert")
@pytest.mark.parametrize("family", ["bert", "modernbert", "gemma", "qwen3"])
def test_the_kernels_pass_their_check_and_give_the_same_vectors(tmp_path, monkeypatch, family):
    sizes = {"intermediate_size": 128, "num_hidden_layers": 1}
    if family == "gemma":
        sizes["layer_types"] = ["sliding_attention"]
    folder = write_embedder(tmp_path, family, **sizes)
    limits = {"batch.prefill_step": 32, "kv.max_context": 32}
    expected = vectors(start_pooling(plan_for(folder, limits))[0])
    # As on CUDA, shapes are rounded and warmed up.
    monkeypatch.setitem(machine.BACKENDS, "cpu", replace(machine.CPU, compiles_kernels=True))
    plan = with_kernels(plan_for(folder, limits | {"model.dtype": "bfloat16"}))
    for name, origin in plan.environment.items():
        monkeypatch.setenv(name, origin.value)
    engine, engine_info = start_pooling(plan)
    assert not engine_info.warnings
    assert engine_info.settings["fast.linear_kernels"]
    assert engine.scheduler.limits.rounds_shapes
    assert np.linalg.norm(vectors(engine) - expected) < 0.05 * np.linalg.norm(expected)
