"""Pooling models on the CPU kernels."""

import json
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from launcher import Embedder
from tests.support.plans import MACHINE, plan_for
from tests.support.pooling_models import EMBEDDERS, TEXTS, write_embedder
from tests.support.pooling_reference import REFERENCE, STRIDE

pytestmark = [pytest.mark.e2e, pytest.mark.linux]

WITH_COMPILER = replace(MACHINE, compiler="g++", cpu_cores=2, openblas=None)


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    monkeypatch.setenv("CXX", "g++")


@pytest.mark.parametrize("family", EMBEDDERS)
def test_vectors_equal_those_of_sentence_transformers_inside_the_estimate(tmp_path, family):
    folder = write_embedder(tmp_path, family)
    plan = plan_for(folder, {"batch.prefill_step": 32_768}, hardware=WITH_COMPILER)
    embedder = Embedder(plan)
    assert "matmul kernels" in embedder._engine.runner.optimizations()
    mx.reset_peak_memory()
    vectors = embedder.embed(TEXTS)
    peak_bytes = mx.get_peak_memory() - mx.get_active_memory()
    expected = json.loads(REFERENCE.read_text())[f"embed {family} None"]
    np.testing.assert_allclose(vectors[:, ::STRIDE], expected, rtol=1e-4, atol=1e-4)
    assert plan.fit.costs.expects_fused_attention
    assert peak_bytes <= plan.fit.costs.step_bytes(len(TEXTS) * 620, 620)
