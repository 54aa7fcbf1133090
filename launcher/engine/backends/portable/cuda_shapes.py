"""Give MLX's quantized matmuls the shapes at which they are fast on CUDA.

There, MLX reads a matrix again for each entry of the input's leading axes, and for each row of
fewer than eight. With more rows it reads the matrix once, but only one thread block works on each
128 outputs, so a narrow matrix leaves most of the GPU idle.
"""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.patching import patch

_SHARING_ROWS = 8  # from this many on, the rows share one read of the matrix
_WIDE = 40_000  # above this many outputs in all, padding to `_SHARING_ROWS` is faster
_SPLITS = 4
_SPLIT_ROWS = range(3, 17)  # `_SPLITS` times as many still fit one thread block
_MAX_SPLIT_OUTPUTS = 8192
_MIN_SPLIT_WEIGHTS = 2**24  # a smaller matrix takes less time than the further operations


def reshape_matmuls(model: nn.Module) -> None:
    """Make quantized layers flatten their input to two axes, and pad or split a few rows."""
    for module in model.modules():
        if type(module) is nn.QuantizedLinear:
            patch(module, _call_reshaped)
        elif type(module) is nn.QuantizedEmbedding:
            patch(module, _call_reshaped, "as_linear")


def _call_reshaped(call: Callable[..., mx.array], layer: nn.Module, x: mx.array) -> mx.array:
    input_size = x.shape[-1]
    num_rows = x.size // input_size
    if num_rows in _SPLIT_ROWS and _should_split(layer, input_size):
        y = _split_matmul(x, layer.weight, layer.scales, layer.biases, layer.group_size, layer.bits)
        return y + layer.bias if "bias" in layer else y
    if (
        1 < num_rows < _SHARING_ROWS
        and layer.bits in (4, 8)
        and num_rows * len(layer.weight) > _WIDE
    ):
        padded = mx.pad(x.reshape(num_rows, -1), [(0, _SHARING_ROWS - num_rows), (0, 0)])
        return call(layer, padded)[:num_rows].reshape(*x.shape[:-1], -1)
    if x.ndim < 3 or num_rows == x.shape[-2]:
        return call(layer, x)
    return call(layer, x.reshape(-1, input_size)).reshape(*x.shape[:-1], -1)


def _should_split(layer: nn.Module, input_size: int) -> bool:
    """Return whether a matrix is large but narrow, and its rows split into whole tiles."""
    output_size = len(layer.weight)
    is_narrow = output_size <= _MAX_SPLIT_OUTPUTS and output_size * input_size >= _MIN_SPLIT_WEIGHTS
    has_whole_tiles = input_size % (_SPLITS * max(layer.group_size, 64)) == 0
    return is_narrow and has_whole_tiles and layer.mode == "affine" and layer.bits in (4, 8)


@mx.compile
def _split_matmul(
    x: mx.array, weight: mx.array, scales: mx.array, biases: mx.array, group_size: int, bits: int
) -> mx.array:
    """Multiply with split-K, by reshapes alone.

    Each row of the input and of the matrix is viewed as `_SPLITS` shorter rows. The matmul
    multiplies every part by every other, and the products of matching parts add up to the result.
    The others waste only arithmetic, which a few rows have to spare.
    """
    arrays = x, weight, scales, biases
    parts = (array.reshape(-1, array.shape[-1] // _SPLITS) for array in arrays)
    products = mx.quantized_matmul(*parts, group_size=group_size, bits=bits)
    products = products.reshape(*x.shape[:-1], _SPLITS, len(weight), _SPLITS)
    first, *rest = (products[..., part, :, part].astype(mx.float32) for part in range(_SPLITS))
    return sum(rest, first).astype(products.dtype)
