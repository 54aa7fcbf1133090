"""Attention over whole texts, for pooling models. It stands in for MLX's, which is not fused."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from launcher.engine.backends.cpu.kernel import FLOAT_TYPES, kernel_for
from launcher.engine.model.patching import patched
from launcher.memory.costs import MAX_CPU_HEAD_SIZE


def dense_attention(
    stock: Callable[..., mx.array],
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    *,
    scale: float,
    mask: mx.array | str | None = None,
    **options: Any,
) -> mx.array:
    """Compute `mx.fast.scaled_dot_product_attention`, and leave unusual input to `stock`."""
    batch, num_heads, num_queries, head_size = queries.shape
    _, num_kv_heads, num_keys, _ = keys.shape
    mask_array = mask if isinstance(mask, mx.array) else None
    mask_strides = _mask_strides(mask_array, batch, num_queries, num_keys)
    is_usual = (
        queries.dtype in FLOAT_TYPES
        and queries.dtype == keys.dtype == values.dtype
        and keys.shape == values.shape == (batch, num_kv_heads, num_keys, head_size)
        and num_heads % num_kv_heads == 0
        and head_size <= MAX_CPU_HEAD_SIZE
        and (num_queries <= num_keys or not isinstance(mask, str))
        and all(option is None for option in options.values())
    )
    if not (is_usual and mask_strides):
        return stock(queries, keys, values, scale=scale, mask=mask, **options)
    sizes = batch, num_heads, num_kv_heads, num_queries, num_keys, head_size
    is_causal = isinstance(mask, str)
    scalars = FLOAT_TYPES[queries.dtype], *sizes, *mask_strides, is_causal, float(scale)
    output = (batch, num_queries, num_heads, head_size), queries.dtype
    kernel = kernel_for("dense_attention", scalars, (output,))
    return kernel(queries, keys, values, mask_array)[0].swapaxes(1, 2)


def with_dense_attention(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a module with the kernel in place of MLX's attention."""
    with patched([mx.fast], dense_attention, "scaled_dot_product_attention"):
        return call(*args, **kwargs)


def _mask_strides(
    mask: mx.array | None, batch: int, num_queries: int, num_keys: int
) -> tuple[int, int] | None:
    """Return a mask's strides by text and by query, or None if the kernel cannot read it."""
    if mask is None:
        return 0, 0
    mask_batch, mask_heads, mask_queries, mask_keys = (1, 1, 1, *mask.shape)[-4:]
    is_broadcast = mask_batch in (1, batch) and mask_queries in (1, num_queries)
    if mask.dtype != mx.bool_ or (mask_heads, mask_keys) != (1, num_keys) or not is_broadcast:
        return None
    return (mask_batch > 1) * mask_queries * num_keys, (mask_queries > 1) * num_keys
