"""Which operations the portable backend's attention takes on each device, and their memory."""

import mlx.core as mx
import pytest

from launcher.engine.backends.portable import attention
from launcher.engine.model.patching import patched
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.hardware.machine import CUDA, METAL
from launcher.memory.costs import estimate_costs
from launcher.memory.score_limit import within_score_limit
from tests.engine.test_portable_batching import decoding
from tests.support.models import write_config
from tests.support.plans import engine_for, plan_for

# With gpt-oss's heads, the scores soon take more than a copy of the keys and values.
GPT_OSS = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}


@pytest.fixture
def as_on_metal(monkeypatch):
    monkeypatch.setattr(attention, "_METAL_HEAD_SIZES", METAL.fused_head_sizes)


@pytest.fixture
def fused_query_lens(monkeypatch):
    """Record the number of queries in each call of fused attention."""
    query_lens = []
    fused = mx.fast.scaled_dot_product_attention

    def recorded(queries, *inputs, **options):
        query_lens.append(queries.shape[2])
        return fused(queries, *inputs, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", recorded)
    return query_lens


def allocate_as_metal(call, queries, keys, values, **options):
    """Build the scores, as the CPU always does, unless MLX has a Metal kernel for the shape."""
    _, heads, query_len, _ = queries.shape
    if query_len > 8 or query_len * heads // keys.shape[1] <= 32:
        return mx.depends(queries, [keys, values])
    return call(queries, keys, values, **options)


@pytest.mark.parametrize("verifies", [False, True])
@pytest.mark.parametrize(
    ("kv_heads", "query_len"), [(8, 2), (8, 6), (8, 7), (8, 8), (8, 9), (8, 16), (2, 4), (2, 16)]
)
def test_a_few_tokens_stay_within_their_reservation(
    tiny, as_on_metal, kv_heads, query_len, verifies
):
    shape = GPT_OSS | {"num_key_value_heads": kv_heads}
    plan = plan_for(tiny(dtype="bfloat16", **shape), {"model.dtype": "bfloat16"})
    costs = estimate_costs(plan.fit.model_spec, METAL, plan.settings.fast)

    def reserved_bytes(context):
        if verifies:
            return costs.decode_bytes([(context, True)] * query_len)
        return costs.prefill_bytes([(query_len, context)])

    def peak_bytes(context):
        queries = mx.zeros((1, 64, query_len, 64))
        pieces = [[mx.zeros((1, kv_heads, context // 2, 64))] * 2] * 2
        mx.eval(queries, pieces)
        mx.synchronize()
        mx.reset_peak_memory()
        active_bytes = mx.get_active_memory()
        with patched([mx.fast], allocate_as_metal, "scaled_dot_product_attention"):
            sinks = mx.zeros(64)
            mx.eval(attention.attend(queries, pieces, 0.1, "causal", sinks, None, None, verifies))
        return (mx.get_peak_memory() - active_bytes) // 2  # float32 is far quicker on a CPU

    assert peak_bytes(4096) <= reserved_bytes(4096) - reserved_bytes(0)


@pytest.mark.parametrize("mask_kind", ["causal", "window", None])
@pytest.mark.parametrize(("num_keys", "padded_len"), [(8, 7), (9, 9), (40, 9)])
def test_padding_for_metal_changes_no_result(
    as_on_metal, fused_query_lens, mask_kind, num_keys, padded_len
):
    queries = mx.random.normal((1, 64, 7, 64))
    piece = [mx.random.normal((1, 8, num_keys, 64)) for _ in range(2)]
    sinks = mx.random.normal((64,))
    distances = mx.arange(num_keys - 7, num_keys)[:, None] - mx.arange(num_keys)
    mask = (distances >= 0) & (distances < 4) if mask_kind == "window" else mask_kind
    actual = attention.attend(queries, [piece], 0.125, mask, sinks, None)
    assert fused_query_lens == [padded_len]
    expected = mx.fast.scaled_dot_product_attention(
        queries, *piece, scale=0.125, mask=mask, sinks=sinks
    )
    assert mx.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("query_len", "fused"), [(1, [1]), (2, []), (16, []), (17, [17])])
def test_on_cuda_a_few_queries_avoid_the_attention_that_plans_each_shape(
    monkeypatch, fused_query_lens, query_len, fused
):
    monkeypatch.setattr(attention, "_MAX_CUDNN_HEAD_SIZE", 128)
    queries = mx.random.normal((1, 4, query_len, 64))
    piece = [mx.random.normal((1, 2, 20, 64)) for _ in range(2)]
    actual = attention.attend(queries, [piece], 0.25, "causal", None, None)
    assert fused_query_lens == fused
    expected = mx.fast.scaled_dot_product_attention(queries, *piece, scale=0.25, mask="causal")
    assert mx.allclose(actual, expected, atol=1e-5)


def test_on_cuda_a_deep_check_avoids_it_where_a_chunk_cannot(tiny, monkeypatch, fused_query_lens):
    monkeypatch.setattr(attention, "_MAX_CUDNN_HEAD_SIZE", 128)
    engine = engine_for(tiny(**GPT_OSS, num_hidden_layers=1))
    decoding(engine, [5], steps=2)
    (seq,) = engine.scheduler.queue.running
    place = seq.num_computed_tokens, seq.block_table, True
    forward = engine.executor.runner.forward
    fused_query_lens.clear()
    check = forward([ScheduledSeq([5], *place, None, 7)], mx.array([5] * 8))
    assert fused_query_lens == []
    chunk = forward([ScheduledSeq([5] * 8, *place)])
    assert fused_query_lens == [8]
    assert mx.allclose(check.logits[-1], chunk.logits[-1], atol=1e-4)


def expand_as_cuda(_, queries, keys, values, *, mask, **options):
    """Return the additive mask that MLX would hand to cuDNN."""
    mask = mx.broadcast_to(mask, (*queries.shape[:3], keys.shape[2]))
    zeros, infinities = (mx.full(mask.shape, value, queries.dtype) for value in (0, -mx.inf))
    return mx.where(mask, zeros, infinities)


def test_on_cuda_a_windows_expanded_mask_is_reserved(tmp_path):
    write_config(tmp_path, "sinks", **GPT_OSS, sliding_window=512)
    plan = plan_for(tmp_path, {"model.dtype": "bfloat16"})
    costs = estimate_costs(plan.fit.model_spec, CUDA, plan.settings.fast)
    (pool,) = (cache.pool for cache in plan.fit.model_spec.caches if cache.window)
    queries = mx.zeros((1, 64, 256, 64), mx.bfloat16)
    piece = [mx.zeros((1, 8, 511 + 256, 64), mx.bfloat16)] * 2
    mask = attention.make_mask(pool, 1024, 256, None)
    mx.eval(queries, piece, mask)
    mx.synchronize()
    mx.reset_peak_memory()
    active_bytes = mx.get_active_memory()
    with patched([mx.fast], expand_as_cuda, "scaled_dot_product_attention"):
        mx.eval(attention.attend(queries, [piece], 0.125, mask, None, None))
    peak_bytes = mx.get_peak_memory() - active_bytes
    reserved_bytes = costs.prefill_bytes([(256, 1280)]) - costs.prefill_bytes([(256, 512)])
    assert peak_bytes <= reserved_bytes < 2 * peak_bytes


@pytest.mark.parametrize(
    ("profile", "overrides", "may_stay_whole"),
    [("gb10", {}, True), ("m-series", {}, True), ("gb10", {"fast.paged_attention": False}, False)],
)
def test_a_chunk_shrinks_only_where_its_mask_is_expanded(
    tmp_path, profile, overrides, may_stay_whole
):
    write_config(tmp_path, "sinks", **GPT_OSS, sliding_window=4096)
    costs = plan_for(tmp_path, overrides, profile=profile, hardware=None).fit.costs
    assert within_score_limit(costs, [(2048, 4096)])
    assert within_score_limit(costs, [(2048, 8192)]) == may_stay_whole
