"""Give MLX's quantized matmuls the shapes at which they are fast on CUDA.

There, MLX reads a matrix again for each entry of the input's leading axes, and for each row if
there are fewer than eight. With more rows it reads the matrix once, but only one thread block works
on each 128 outputs, so a narrow matrix leaves most of the GPU idle.

Split-K mends both, and needs only reshapes. Each row of the input and of the matrix is viewed as a
few shorter rows, its *parts*. The matmul multiplies every part by every other, and the products of
matching parts add up to the result. The others waste arithmetic, which a few rows have to spare.
"""

import copy
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.patching import patch, set_private_attr

_MAX_NARROW_OUTPUTS = 8192  # which makes 64 thread blocks
_MIN_SPLIT_WEIGHTS = 2**24  # a smaller matrix takes less time than the further operations
_TILE_INPUTS = 64  # MLX's kernel takes a row in tiles of this width, or of a group's if wider


def reshape_matmuls(model: nn.Module) -> None:
    """Make quantized layers flatten their input to two axes, and split it if it has few rows."""
    methods = {nn.QuantizedLinear: "__call__", nn.QuantizedEmbedding: "as_linear"}
    for module in model.modules():
        if method := methods.get(type(module)):
            set_private_attr(module, "_split_layers", _split_layers(module))
            patch(module, _call_reshaped, method)


def _split_layers(layer: nn.Module) -> dict[int, nn.Module]:
    """Return a view of the layer for each number of splits that suits its matrix."""
    output_size, num_groups = layer.scales.shape
    input_size = num_groups * layer.group_size
    if layer.bits not in (4, 8) or output_size * input_size < _MIN_SPLIT_WEIGHTS:
        return {}
    return {
        num_splits: _view_in_parts(layer, num_splits)
        for num_splits in (2, 4)
        if input_size % (num_splits * max(layer.group_size, _TILE_INPUTS)) == 0
    }


def _num_splits(num_rows: int, output_size: int) -> int:
    """Return the splits that make at least eight rows, or double a narrow matrix's blocks."""
    if 1 < num_rows < 8:
        return 4 if num_rows < 4 else 2
    return 2 if 8 <= num_rows <= 16 and output_size <= _MAX_NARROW_OUTPUTS else 1


def _view_in_parts(layer: nn.Module, num_splits: int) -> nn.Module:
    """Return a layer without a bias that has each part of a row as a row. No weight is copied."""
    view = copy.copy(layer)
    view.pop("bias", None)
    for name in ("weight", "scales", "biases"):
        if layer.get(name) is not None:
            view[name] = layer[name].reshape(num_splits * len(layer[name]), -1)
    return view


def _call_reshaped(call: Callable[..., mx.array], layer: nn.Module, x: mx.array) -> mx.array:
    *leading, input_size = x.shape
    num_rows = x.size // input_size
    num_splits = _num_splits(num_rows, len(layer.weight))
    if (view := layer._split_layers.get(num_splits)) is not None:
        y = _reduce_splits(call(view, x.reshape(num_rows * num_splits, -1)), num_splits, *leading)
        return y + layer.bias if "bias" in layer else y
    if x.ndim < 3 or num_rows == leading[-1]:
        return call(layer, x)
    return call(layer, x.reshape(num_rows, input_size)).reshape(*leading, -1)


@mx.compile
def _reduce_splits(products: mx.array, num_splits: int, *leading: int) -> mx.array:
    """Add up the products of matching parts, into a result with these leading axes."""
    products = products.reshape(*leading, num_splits, -1, num_splits)
    first, *rest = (products[..., part, :, part].astype(mx.float32) for part in range(num_splits))
    return sum(rest, first).astype(products.dtype)
