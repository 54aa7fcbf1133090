"""Attention over keys and values that may lie in several pieces."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx

from launcher.engine.model.cache_specs import Quantization
from launcher.hardware.machine import CUDA, METAL
from launcher.memory.costs import LAYERS_IN_FLIGHT, RESERVED_SCORE_COPIES
from launcher.memory.model_spec import PAGE_TOKENS, KVCacheGroup

# The arrays of `LayerCacheSpec.parts` for a stretch of tokens. Their first axis has an entry for
# each sequence, or a single entry that all sequences share.
Piece = Sequence[mx.array]

# With more queries than this, concatenating the pieces for fused attention is cheaper than
# materializing the scores.
FEW_QUERIES = 16
_SCORE_COPIES = 5  # that unfused attention may hold at once
# On CUDA, fused attention for several queries goes through cuDNN if the heads are small enough.
# That takes 50 ms to plan each new shape, and every check of draft tokens has one.
_MAX_CUDNN_HEAD_SIZE = max(CUDA.fused_head_sizes) if mx.cuda.is_available() else 0
# For fewer queries than this, Metal's fused kernel takes at most 32 for each KV head. Past that,
# MLX builds the scores after all.
_MIN_METAL_QUERIES = 9
_METAL_HEAD_SIZES = METAL.fused_head_sizes if mx.metal.is_available() else ()
# Metal gives a batched matmul one threadgroup for each tile of the result, however long its sums
# are. So the values of a longer piece are summed page by page, side by side.
_LONG_PIECE_TOKENS = 1024


class PartialAttention(NamedTuple):
    """The result of attention over some of the keys, as `[batch, heads, queries, size]`."""

    output: mx.array
    log_sum_exp: mx.array  # of their scores, in float32, with a size of 1

    def merge(self, other: "PartialAttention") -> "PartialAttention":
        """Return the result over the keys of both."""
        share = mx.sigmoid(self.log_sum_exp - other.log_sum_exp)
        output = (share * self.output + (1 - share) * other.output).astype(self.output.dtype)
        return PartialAttention(output, mx.logaddexp(self.log_sum_exp, other.log_sum_exp))


def attend(
    queries: mx.array,
    pieces: Sequence[Piece],
    scale: float,
    mask: Any,
    sinks: mx.array | None,
    quantization: Quantization | None,
    prefix: PartialAttention | None = None,
    verifies: bool = False,
) -> mx.array:
    """Compute attention over the pieces, as if they were concatenated along the tokens.

    `prefix` is the result for any further keys, which the pieces and the mask leave out.
    `verifies` says that the queries are those of draft tokens.
    """
    if quantization or prefix:
        return _attend_in_place(queries, pieces, scale, mask, sinks, quantization, prefix)
    scores_fit = _scores_fit(queries, pieces[0], verifies)
    if scores_fit and _is_fused_slower(queries, pieces):
        return _attend_in_place(queries, pieces, scale, mask, sinks, None, None)
    keys, values = join(pieces)
    if not scores_fit and _is_too_short_for_metal(queries, keys):
        return _attend_padded(queries, keys, values, scale, mask, sinks)
    return mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=scale, mask=mask, sinks=sinks
    )


def _scores_fit(queries: mx.array, piece: Piece, verifies: bool) -> bool:
    """Return whether the step's reservation holds the scores of unfused attention.

    Every step reserves a KV copy for each layer in flight. A decoding or draft token also reserves
    scores, but a prefill chunk with a fused head size does not.
    """
    _, heads, query_len, _ = queries.shape
    if query_len == 1:
        return True
    num_copies = _SCORE_COPIES - RESERVED_SCORE_COPIES if verifies else _SCORE_COPIES
    kv_size = sum(part.shape[1] * part.shape[3] for part in piece)
    return num_copies * heads * query_len <= LAYERS_IN_FLIGHT * kv_size


def _is_fused_slower(queries: mx.array, pieces: Sequence[Piece]) -> bool:
    """Return whether fused attention would lose its gain to a copy, or to cuDNN's planning."""
    _, _, query_len, head_size = queries.shape
    needs_plan = query_len > 1 and head_size <= _MAX_CUDNN_HEAD_SIZE
    return query_len <= FEW_QUERIES and (len(pieces) > 1 or needs_plan)


def _is_too_short_for_metal(queries: mx.array, keys: mx.array) -> bool:
    """Return whether Metal needs more queries to fuse attention, and has the keys for as many."""
    _, _, query_len, head_size = queries.shape
    return head_size in _METAL_HEAD_SIZES and query_len < _MIN_METAL_QUERIES <= keys.shape[2]


def _attend_padded(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    mask: Any,
    sinks: mx.array | None,
) -> mx.array:
    """Run fused attention with the queries padded to Metal's minimum.

    The padding goes first, since a causal mask aligns the last query with the last key.
    """
    num_padding = _MIN_METAL_QUERIES - queries.shape[2]
    queries = mx.pad(queries, [(0, 0), (0, 0), (num_padding, 0), (0, 0)])
    if isinstance(mask, mx.array):
        mask = mx.pad(mask, [(num_padding, 0), (0, 0)], constant_values=True)
    output = mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=scale, mask=mask, sinks=sinks
    )
    return output[:, :, num_padding:]


def join(pieces: Sequence[Piece]) -> Piece:
    """Concatenate pieces along the tokens."""
    if len(pieces) == 1:
        return pieces[0]
    return [mx.concatenate(parts, axis=2) for parts in zip(*pieces, strict=True)]


def visible_ranges(
    pool: KVCacheGroup, context_len: int, query_len: int, window: int | None = None
) -> list[range]:
    """Return the positions that at least one of `query_len` new tokens attends to."""
    first = context_len + 1 - pool.latest(min(window or context_len + 1, context_len + 1))
    if first <= pool.keep:
        return [range(context_len + query_len)]
    return [
        positions
        for positions in (range(pool.keep), range(first, context_len + query_len))
        if positions
    ]


def make_mask(
    pool: KVCacheGroup,
    context_len: int,
    query_len: int,
    window: int | None,
    sees_ahead: bool = False,
) -> Any:
    """Return the mask over `visible_ranges`. The model's `window` may be narrower than `pool`'s."""
    ranges = visible_ranges(pool, context_len, query_len)
    end = context_len + query_len
    num_latest = pool.latest(min(window or end, end))
    if end - num_latest <= max(ranges[-1].start, pool.keep):
        return "causal" if query_len > 1 and not sees_ahead else None
    query = mx.arange(context_len, end)[:, None]
    key = mx.concatenate([mx.arange(positions.start, positions.stop) for positions in ranges])
    is_in_window = (key < pool.keep) | (key > query - num_latest)
    return is_in_window if sees_ahead else is_in_window & (key <= query)


def multiply(
    x: mx.array, parts: Piece, transpose: bool, quantization: Quantization | None
) -> mx.array:
    """Multiply `[batch, KV heads, queries, size]` by a piece's keys, transposed, or its values."""
    batch_size, kv_heads, _, size = x.shape
    if len(parts[0]) < batch_size:  # a shared piece is read once for the whole batch
        stacked = x.swapaxes(0, 1).reshape(1, kv_heads, -1, size)
        y = multiply(stacked, parts, transpose, quantization)
        return y.reshape(kv_heads, batch_size, -1, y.shape[-1]).swapaxes(0, 1)
    if quantization:
        return mx.quantized_matmul(x, *parts, transpose, *quantization)
    return x @ parts[0].swapaxes(2, 3) if transpose else _sum_values(x, parts[0])


def _sum_values(weights: mx.array, values: mx.array) -> mx.array:
    """Return `weights @ values`."""
    num_tokens = values.shape[2]
    if num_tokens < _LONG_PIECE_TOKENS:
        return weights @ values
    end = num_tokens - num_tokens % PAGE_TOKENS
    weights_by_page = mx.unflatten(weights[..., :end], -1, (-1, PAGE_TOKENS)).swapaxes(2, 3)
    total = (weights_by_page @ mx.unflatten(values[:, :, :end], 2, (-1, PAGE_TOKENS))).sum(axis=2)
    return total if end == num_tokens else mx.addmm(total, weights[..., end:], values[:, :, end:])


def _attend_in_place(
    queries: mx.array,
    pieces: Sequence[Piece],
    scale: float,
    mask: Any,
    sinks: mx.array | None,
    quantization: Quantization | None,
    prefix: PartialAttention | None,
) -> mx.array:
    """Compute attention piece by piece, unfused, so that a shared prefix is never copied."""
    batch_size, heads, query_len, head_size = queries.shape
    kv_heads = pieces[0][0].shape[1]
    num_key_parts = len(pieces[0]) // 2
    grouped = (queries * scale).reshape(batch_size, kv_heads, -1, head_size)
    scores = mx.concatenate(
        [multiply(grouped, piece[:num_key_parts], True, quantization) for piece in pieces], axis=-1
    )
    num_keys = scores.shape[-1]
    scores = scores.reshape(batch_size, heads, query_len, num_keys)
    if isinstance(mask, str):
        mask = mx.arange(num_keys - query_len, num_keys)[:, None] >= mx.arange(num_keys)
    if mask is not None:
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
    if sinks is not None:
        column = mx.broadcast_to(
            sinks.astype(scores.dtype)[:, None, None], (batch_size, heads, query_len, 1)
        )
        scores = mx.concatenate([scores, column], axis=-1)
    if prefix:
        # The prefix counts as one more key. The shift brings its score near 0, where rounding it
        # to 16 bits loses nothing.
        shift = prefix.log_sum_exp.astype(scores.dtype)
        column = (prefix.log_sum_exp - shift).astype(scores.dtype)
        scores = mx.concatenate([scores - shift, column], axis=-1)
    weights = mx.softmax(scores, axis=-1, precise=True)
    by_kv_head = weights.reshape(batch_size, kv_heads, -1, scores.shape[-1])
    bounds = [0, *accumulate(piece[0].shape[2] for piece in pieces)]
    first, *rest = (
        multiply(by_kv_head[..., start:stop], piece[num_key_parts:], False, quantization)
        for piece, start, stop in zip(pieces, bounds, bounds[1:], strict=False)
    )
    output = sum(rest, first).reshape(batch_size, heads, query_len, -1)
    return output + weights[..., -1:] * prefix.output if prefix else output
