"""Recurrent state returns to the last accepted token, without a second pass of the model."""

import mlx.core as mx
import pytest
from mlx_lm.models.gated_delta import gated_delta_ops

from launcher.engine.backends.portable import delta_rule
from launcher.engine.protocol.request import Request, SamplingParams
from tests.support.plans import engine_for
from tests.support.rollback import MODELS, STOCK, worst_error


@pytest.mark.parametrize("name", MODELS)
def test_on_stock_operations(tiny, tmp_path, name):
    assert worst_error(tiny, tmp_path, name, "float32", STOCK) < 1e-3


def test_gated_delta_scans_again_where_mlx_lm_has_a_kernel(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(delta_rule, "MIN_TOKENS", 99)  # so the CPU takes Metal's path
    assert worst_error(tiny, tmp_path, next(iter(MODELS)), "float32", STOCK) < 1e-3


@pytest.mark.parametrize("has_equal_keys", [False, True])
def test_the_delta_rules_updates_give_the_loops_state_after_every_token(has_equal_keys):
    """Equal keys with a gain of 1 are the worst case for the triangular system."""
    mx.random.seed(0)
    q, k = (mx.random.normal((1, 16, 2, 8)) for _ in range(2))
    decay, gain = (mx.random.uniform(shape=(1, 16, 4)) for _ in range(2))
    if has_equal_keys:
        k = mx.repeat(k[:, :1], 16, axis=1)
        decay, gain = mx.ones_like(decay), mx.ones_like(gain)
    decay[0, 3, 0] = 0
    k /= mx.linalg.norm(k, axis=-1, keepdims=True)
    terms = q, k, mx.random.normal((1, 16, 4, 6)), decay, gain
    state = mx.random.normal((1, 4, 6, 8))
    output, updates = delta_rule.solve(terms, state)
    assert mx.allclose(output, gated_delta_ops(*terms, state)[0], atol=1e-4)
    for num_tokens in range(1, 17):
        _, expected = gated_delta_ops(*(term[:, :num_tokens] for term in terms), state)
        assert mx.allclose(updates.state_after(num_tokens), expected, atol=1e-4)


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
