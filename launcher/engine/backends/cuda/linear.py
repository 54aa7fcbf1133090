"""Linear layers that read their weights once for all rows.

Stock MLX reads quantized weights once for each row of a `[rows, 1, width]` batch, and takes a
minute to compile each tile size of its larger product. These layers use neither.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear

from launcher.engine.backends.cuda.products import MAX_ROWS, Matrix, Product
from launcher.engine.model.hooks import intercept

LINEARS = (nn.Linear, nn.QuantizedLinear)
_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)


class Siblings:
    """Layers that are given the same input. The first one called computes all their outputs."""

    def __init__(self, layers: list[nn.Module], matrices: list[Matrix]) -> None:
        self.product = Product(matrices)
        self._ids = [id(layer) for layer in layers]
        self._input: mx.array | None = None
        self._outputs: dict[int, mx.array] = {}

    def output(self, layer: nn.Module, x: mx.array) -> mx.array:
        if x is not self._input or id(layer) not in self._outputs:
            shapes = [(*x.shape[:-1], width) for width in self.product.widths]
            self._outputs = dict(zip(self._ids, self.product(x, shapes), strict=True))
        output = self._outputs.pop(id(layer))
        self._input = x if self._outputs else None
        return output


def speed_up_linears(model: nn.Module) -> None:
    for layer in model.modules():
        kind = type(layer)
        if kind is QuantizedSwitchLinear and (matrix := Matrix.of(layer)):
            attach(layer, "_product", Product([matrix], experts=True))
            intercept(layer, _experts)
        elif kind in LINEARS + _EMBEDDINGS:
            matrix = Matrix.of(layer)
            attach(layer, "_siblings", matrix and Siblings([layer], [matrix]))
            intercept(layer, _linear, "__call__" if kind in LINEARS else "as_linear")


def attach(layer: nn.Module, name: str, value: object) -> None:
    object.__setattr__(layer, name, value)


def _linear(call: Callable[..., mx.array], layer: Any, x: mx.array) -> mx.array:
    siblings: Siblings | None = layer._siblings
    rows = x.size // x.shape[-1]
    if siblings and 0 < rows <= MAX_ROWS and x.dtype == siblings.product.format.dtype:
        return siblings.output(layer, x)
    if "scales" not in layer:
        return call(layer, x)
    if rows <= MAX_ROWS or isinstance(layer, _EMBEDDINGS):
        return call(layer, x.reshape(rows, -1)).reshape(*x.shape[:-1], -1)
    # The dependency keeps MLX from expanding a matrix before its input is ready.
    packed = mx.depends(layer["weight"], x)
    scales, biases = layer["scales"], layer.get("biases")
    weight = mx.dequantize(
        packed, scales, biases, layer.group_size, layer.bits, layer.mode, dtype=x.dtype
    )
    return mx.addmm(layer["bias"], x, weight.T) if "bias" in layer else x @ weight.T


def _experts(
    call: Callable[..., mx.array],
    layer: Any,
    x: mx.array,
    indices: mx.array,
    sorted_indices: bool = False,
) -> mx.array:
    """Each row of `x` goes to one expert, or to all of those on the last axis of `indices`."""
    product: Product = layer._product
    rows = x.shape[:-2]
    aligned = rows in (indices.shape, (*indices.shape[:-1], 1)) and x.shape[-2] == 1
    if not aligned or x.dtype != product.format.dtype:
        return call(layer, x, indices, sorted_indices)
    return product(x, [(*indices.shape, 1, product.widths[0])], indices)[0]
