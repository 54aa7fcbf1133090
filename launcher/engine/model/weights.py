"""The dtypes and sizes of a model's parameters."""

from collections import Counter
from functools import lru_cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map_with_path


def is_adapter(path: str) -> bool:
    """Return whether a parameter is an adapter's. Those keep the dtype of their training."""
    return path.endswith((".lora_a", ".lora_b", ".lora_gain"))


def cast(model: nn.Module, dtype: str) -> None:
    """Cast the floating-point parameters lazily, except those that the model keeps in float32."""
    may_cast = getattr(model, "cast_predicate", None) or (lambda _: True)

    def convert(path: str, array: mx.array) -> mx.array:
        floating = mx.issubdtype(array.dtype, mx.floating) and not is_adapter(path)
        return array.astype(getattr(mx, dtype)) if floating and may_cast(path) else array

    model.update(tree_map_with_path(convert, model.parameters()))


@lru_cache(typed=True)
def dtype_name(dtype: mx.Dtype | np.dtype) -> str:
    """Return a dtype's bare name, which is the same in NumPy and MLX."""
    return str(dtype).rpartition(".")[2]


def dtype_of(model: nn.Module) -> str:
    """Return the name of the floating-point dtype that most parameters have."""
    sizes: Counter[str] = Counter()
    for path, array in tree_flatten(model.parameters()):
        if mx.issubdtype(array.dtype, mx.floating) and not is_adapter(path):
            sizes[dtype_name(array.dtype)] += array.size
    return sizes.most_common(1)[0][0]


def dequantized(
    layer: nn.Module, packed: mx.array, scales: mx.array, biases: mx.array | None, dtype: mx.Dtype
) -> mx.array:
    """Dequantize some of a layer's weights, as `mx.dequantize` would.

    For one bit MLX has no CUDA kernel, and returns uninitialized memory without an error.
    """
    if layer.bits > 1 or biases is None:
        form = layer.group_size, layer.bits, layer.mode
        return mx.dequantize(packed, scales, biases, *form, dtype=dtype)
    is_set = (packed[..., None] >> mx.arange(32, dtype=mx.uint32)) & 1 != 0
    groups = is_set.reshape(*scales.shape, -1) * scales[..., None].astype(dtype)
    return (groups + biases[..., None].astype(dtype)).flatten(-2)


def parameter_bytes(module: nn.Module) -> int:
    return sum(array.nbytes for _, array in tree_flatten(module.parameters()))
