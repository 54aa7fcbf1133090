"""Launch the prefill attention of warpgroup_attention.cuh, which only a Hopper GPU can run."""

import math
from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda import device
from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch

_HEAD_SIZES = (64, 128, 192, 256)
_BLOCK_QUERIES = 128
_MIN_QUERIES = 33  # fewer read the keys straight from global memory
_SHORT_CONTEXT = 512  # tokens, up to which splitting the keys gains nothing
_THREADS = 256
_MAX_HELD = 128  # dimensions of a query that stay in registers, to spare reads of shared memory
_RING_TOKENS = 3 * 64  # of quantized KV, which wait in shared memory if it has the room


def should_use(layer: LayerCacheSpec, forward_batch: ForwardBatch, gqa_ratio: int) -> bool:
    """Return whether the kernel can run a pass of plain causal attention, and is the faster.

    It does not split the keys, so a long context needs enough queries to fill half of the GPU.
    """
    gpu = device.current()
    query_lens = forward_batch.query_lens
    if not gpu.has_warpgroups or layer.soft_cap:
        return False
    if not {layer.keys.size, layer.values.size} <= {*_HEAD_SIZES}:
        return False
    is_captured = forward_batch.positions is not None  # a graph serves contexts of any length
    if is_captured or forward_batch.decodes or max(query_lens) * gqa_ratio < _MIN_QUERIES:
        return False
    num_blocks = layer.keys.number * sum(query_lens) * gqa_ratio // _BLOCK_QUERIES
    is_short = max(forward_batch.context_lens) + max(query_lens) <= _SHORT_CONTEXT
    return is_short or 2 * num_blocks >= gpu.multiprocessors


def attend(
    layer: LayerCacheSpec,
    pages_type: str,
    forward_batch: ForwardBatch,
    inputs: list[mx.array],
    scale: float,
    layer_index: int,
) -> mx.array:
    """Return the attention as `[tokens, heads, 1, size]`.

    `inputs` are the queries in that layout, the result of the KV write, and the table of rows.
    """
    queries = inputs[0]
    gqa_ratio = queries.shape[1] // layer.keys.number
    query_lens = forward_batch.query_lens
    num_blocks = math.ceil(max(query_lens) * gqa_ratio / _BLOCK_QUERIES)
    return _kernel(layer, pages_type, gqa_ratio, scale)(
        inputs,
        [(*queries.shape[:-1], layer.values.size)],
        [queries.dtype],
        [layer_index],
        (layer.keys.number, num_blocks, len(query_lens)),
    )[0]


@cache
def _kernel(layer: LayerCacheSpec, pages_type: str, gqa_ratio: int, scale: float) -> Kernel:
    held = min(_MAX_HELD, layer.keys.size)
    shared_bytes = 256 * (2 * layer.keys.size + layer.values.size - held)
    ring_bytes = _RING_TOKENS * layer.token_bytes // layer.keys.number
    has_ring = bool(layer.quantization and device.HOPPER.resident_blocks(shared_bytes + ring_bytes))
    if has_ring:
        shared_bytes += ring_bytes
    body = f"""attend_by_warpgroups<{pages_type}, {gqa_ratio}, {held}, {int(has_ring)}>(
        (uint4*)q, (pair*)out, (Row*)table, layer, {float(scale)!r}f);"""
    headers = "rows pages warpgroup warpgroup_attention"
    return Kernel(headers, ["q", "stored", "table", "out"], ["layer"], _THREADS, body, shared_bytes)
