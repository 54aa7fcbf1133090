"""Attention over keys and values that may lie in several pieces."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx

from launcher.engine.model.cache_specs import Quantization
from launcher.memory.model_spec import KVCacheGroup

Piece = Sequence[mx.array]  # a layer's parts for some tokens: of each row, or one that all share

FEW_QUERIES = 16  # for more, joining the pieces costs less than the scores that fusing saves


def attend(
    queries: mx.array,
    pieces: Sequence[Piece],
    scale: float,
    mask: Any,
    sinks: mx.array | None,
    quantization: Quantization | None,
) -> mx.array:
    if quantization or (len(pieces) > 1 and queries.shape[2] <= FEW_QUERIES):
        return _attend_in_place(queries, pieces, scale, mask, sinks, quantization)
    keys, values = join(pieces)
    return mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=scale, mask=mask, sinks=sinks
    )


def join(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    return [mx.concatenate(parts, axis=2) for parts in zip(*pieces, strict=True)]


def visible_ranges(
    pool: KVCacheGroup, past: int, count: int, window: int | None = None
) -> list[range]:
    """The positions that any of `count` new tokens attends to."""
    first = past + 1 - pool.latest(min(window or past + 1, past + 1))
    if first <= pool.keep:
        return [range(past + count)]
    return [each for each in (range(pool.keep), range(first, past + count)) if each]


def make_mask(pool: KVCacheGroup, past: int, count: int, window: int | None) -> Any:
    """Over `visible_ranges`. The model may ask for a narrower `window` than the pool's."""
    ranges, end = visible_ranges(pool, past, count), past + count
    latest = pool.latest(min(window or end, end))
    if end - latest <= max(ranges[-1].start, pool.keep):
        return "causal" if count > 1 else None
    query = mx.arange(past, end)[:, None]
    key = mx.concatenate([mx.arange(each.start, each.stop) for each in ranges])
    return (key <= query) & ((key < pool.keep) | (key > query - latest))


def _attend_in_place(
    queries: mx.array,
    pieces: Sequence[Piece],
    scale: float,
    mask: Any,
    sinks: mx.array | None,
    quantization: Quantization | None,
) -> mx.array:
    """Unfused, so that a prefix which many sequences share is never copied."""

    def multiply(x: mx.array, parts: Piece, transpose: bool) -> mx.array:
        if len(parts[0]) < len(x):  # it is read once for all rows
            stacked = x.swapaxes(0, 1).reshape(1, kv_heads, -1, x.shape[-1])
            y = multiply(stacked, parts, transpose)
            return y.reshape(kv_heads, rows, -1, y.shape[-1]).swapaxes(0, 1)
        if quantization:
            return mx.quantized_matmul(x, *parts, transpose, *quantization)
        return x @ (parts[0].swapaxes(2, 3) if transpose else parts[0])

    rows, heads, count, size = queries.shape
    kv_heads, half = pieces[0][0].shape[1], len(pieces[0]) // 2
    grouped = (queries * scale).reshape(rows, kv_heads, -1, size)
    scores = mx.concatenate([multiply(grouped, piece[:half], True) for piece in pieces], axis=-1)
    keys = scores.shape[-1]
    scores = scores.reshape(rows, heads, count, keys)
    if isinstance(mask, str):
        mask = mx.arange(keys - count, keys)[:, None] >= mx.arange(keys)
    if mask is not None:
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
    if sinks is not None:
        column = mx.broadcast_to(sinks.astype(scores.dtype)[:, None, None], (rows, heads, count, 1))
        scores = mx.concatenate([scores, column], axis=-1)
    weights = mx.softmax(scores, axis=-1, precise=True)
    weights = weights.reshape(rows, kv_heads, -1, scores.shape[-1])
    bounds = [0, *accumulate(piece[0].shape[2] for piece in pieces)]
    first, *rest = (
        multiply(weights[..., start:stop], piece[half:], False)
        for piece, start, stop in zip(pieces, bounds, bounds[1:], strict=False)
    )
    return sum(rest, first).reshape(rows, heads, count, -1)
