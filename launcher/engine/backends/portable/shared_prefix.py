"""Cascade attention: a long prefix is read once, for the queries of all sequences that share it.

Those sequences may lie in different slabs, or check draft tokens. Each then attends to its own
tokens, and weighs the two results by the log-sum-exp of the prefix's scores.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.portable.attention import PartialAttention, Piece, multiply
from launcher.engine.backends.portable.slab_layout import Span
from launcher.engine.model.cache_specs import Quantization
from launcher.engine.model.selection import Selection
from launcher.memory.model_spec import PAGE_TOKENS

# A shorter prefix takes less time to read again than the further operations take to launch.
MIN_SHARED_TOKENS = 2048

# The shapes of Metal's split-KV kernel in MLX 0.32.5, which takes no mask and no sinks. No other
# fused kernel both spreads the keys over the GPU and loads each of them once for many queries.
_HAS_SPLIT_KERNEL = mx.metal.is_available()
_SPLIT_QUERIES = range(33, 129)  # for each KV head
_SPLIT_HEAD_SIZES = (64, 72, 80, 96, 128, 192, 256)
_SPLIT_MIN_KV_HEADS = 2


class SharedPrefix(NamedTuple):
    """Whole pages that several sequences attend to, and the rows of the input that do."""

    span: Span
    rows: Selection
    places: dict[int, slice]  # within `rows`, by the index of each attention call that has some


def find_shared_prefixes(
    calls: Sequence[tuple[Selection, Sequence[Span]]], num_readers: dict[Span, int]
) -> list[SharedPrefix]:
    """Return the long spans that several sequences read.

    `calls` has the rows of each attention call, and the spans that all of them see in full.
    """
    prefixes = []
    for span, count in num_readers.items():
        num_tokens = span.stop - span.start
        if count < 2 or num_tokens < MIN_SHARED_TOKENS or num_tokens % PAGE_TOKENS:
            continue
        indices: list[int | None] = []
        places = {}
        for call, (rows, spans) in enumerate(calls):
            if span in spans:
                places[call] = slice(len(indices), len(indices) + len(rows.indices))
                indices += rows.indices
        if places:
            prefixes.append(SharedPrefix(span, Selection(indices, calls[0][0].total), places))
    return prefixes


def attend_to_prefix(
    queries: mx.array, prefix: Piece, scale: float, quantization: Quantization | None
) -> PartialAttention:
    """Attend from queries of shape `[rows, heads, 1, size]` to one prefix of whole pages.

    Fused attention returns no log-sum-exp, so the scores are computed either way. With many
    queries, reading the keys twice moves fewer bytes than turning the scores into the output.
    """
    num_rows, heads, _, head_size = queries.shape
    kv_heads = prefix[0].shape[1]
    keys, values = prefix[: len(prefix) // 2], prefix[len(prefix) // 2 :]
    stacked = queries.swapaxes(0, 1).reshape(1, kv_heads, -1, head_size)
    scores = multiply(stacked * scale, keys, True, quantization)
    # MLX rounds a log-sum-exp to its input's type. For a page, that is no worse than for a score.
    by_page = mx.logsumexp(mx.unflatten(scores, -1, (-1, PAGE_TOKENS)), axis=-1)
    log_sum_exp = mx.logsumexp(by_page.astype(mx.float32), axis=-1)
    if not quantization and _takes_split_kernel(stacked, values[0]):
        output = _attend_fused(stacked, keys[0], values[0], scale)
    else:
        output = multiply(mx.softmax(scores, axis=-1, precise=True), values, False, quantization)
    return PartialAttention(
        *(part.reshape(heads, num_rows, 1, -1).swapaxes(0, 1) for part in (output, log_sum_exp))
    )


def _takes_split_kernel(stacked: mx.array, values: mx.array) -> bool:
    _, kv_heads, num_queries, head_size = stacked.shape
    return (
        _HAS_SPLIT_KERNEL
        and num_queries >= _SPLIT_QUERIES.start
        and kv_heads >= _SPLIT_MIN_KV_HEADS
        and head_size == values.shape[-1]
        and head_size in _SPLIT_HEAD_SIZES
    )


def _attend_fused(stacked: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
    """Run fused attention in as few equal calls as fit the kernel, with each query as a head."""
    _, kv_heads, num_queries, head_size = stacked.shape
    num_calls = -(-num_queries // _SPLIT_QUERIES[-1])
    bounds = [num_queries * call // num_calls for call in range(1, num_calls)]
    outputs = [
        mx.fast.scaled_dot_product_attention(
            part.reshape(1, -1, 1, head_size), keys, values, scale=scale
        ).reshape(1, kv_heads, -1, head_size)
        for part in mx.split(stacked, bounds, axis=2)
    ]
    return mx.concatenate(outputs, axis=2)
