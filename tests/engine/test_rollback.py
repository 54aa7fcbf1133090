"""Recurrent state returns to the last accepted token, without a second pass of the model."""

import mlx.core as mx
import pytest

from launcher.engine.protocol.request import Request, SamplingParams
from tests.support.plans import engine_for
from tests.support.rollback import MODELS, STOCK, worst_error


@pytest.mark.parametrize("name", MODELS)
def test_on_stock_operations(tiny, tmp_path, name):
    assert worst_error(tiny, tmp_path, name, "float32", STOCK) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("hybrid", {"linear_num_value_heads": 8, "linear_key_head_dim": 128}),
        ("mamba2", {"state_size": 128, "num_heads": 8}),
        ("mamba", {"state_size": 256}),
    ],
)
def test_a_speculative_step_stays_within_its_reservation(tiny, family, changes):
    settings = {"model.lookup_tokens": 7, "fast.cpu_kernels": False, "prompt_cache.enabled": False}
    engine = engine_for(tiny(family, num_hidden_layers=8, **changes), settings)
    sampling = SamplingParams(1.0, logit_bias={5: 12, 6: 10}, seed=3)
    for number in range(2):
        engine.add(Request(number, [5, 5, 6] * 3, 24, sampling))
    weights_bytes = engine.executor.allocator.weights_bytes
    while engine.busy:
        before = engine.stats()
        mx.reset_peak_memory()
        engine.step()
        after = engine.stats()
        promised = (stats.reserved_bytes + stats.padding_bytes for stats in (before, after))
        assert after.peak_bytes - weights_bytes <= max(*promised, 20_000)
    assert after.counts["draft_tokens"] > after.counts["accepted_tokens"] > 0
