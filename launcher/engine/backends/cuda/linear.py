"""Putting a model's matrix products on our kernels, which read the weights once for all rows.

Stock MLX reads quantized weights once for each row of a `[rows, 1, width]` batch, and takes a
minute to compile each tile size of its larger product. These layers use neither.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda.activations import PARTS, gate_of
from launcher.engine.backends.cuda.dequantize import dequantize, embedding_lookup
from launcher.engine.backends.cuda.formats import Matrix
from launcher.engine.backends.cuda.fused_moe import GatedExperts, group_layer, group_mlp
from launcher.engine.backends.cuda.matmul import Matmul
from launcher.engine.backends.cuda.moe_block import fuse_routing
from launcher.engine.model.merged_linear import MergedLinear
from launcher.engine.model.mlx_lm_compat import (
    QuantizedMultiLinear,
    QuantizedSwitchLinear,
    SwitchGLU,
    SwitchLinear,
)
from launcher.engine.model.patching import patch, set_private_attr
from launcher.engine.model.weights import dtype_of
from launcher.settings.sizes import MIB

# More rows go to cuBLAS. A quantized matrix must first be expanded, which takes more rows to repay.
MAX_ROWS, MAX_QUANTIZED_ROWS = 128, 384
_MAX_EXPANDED_BYTES = 512 * MIB  # a larger matrix, such as a vocabulary's, is never expanded

LINEARS = (nn.Linear, nn.QuantizedLinear)
_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
_SWITCHES = (SwitchLinear, QuantizedSwitchLinear)


def speed_up_linears(model: nn.Module, dtype: mx.Dtype | None = None) -> None:
    """`dtype` is that of the activations: by default, what most of the parameters have."""
    modules, dtype = model.modules(), dtype or getattr(mx, dtype_of(model))
    for module in modules:
        _speed_up_layer(module, dtype)
    for module in modules:
        _fuse_gate(module)
    for module in modules:
        fuse_routing(module)


def matrix_of(layer: nn.Module | None) -> Matrix | None:
    """The weights of a layer that runs on our kernels."""
    return getattr(layer, "_matrix", None)


def _speed_up_layer(layer: nn.Module, dtype: mx.Dtype) -> None:
    kind = type(layer)
    if kind is QuantizedMultiLinear:
        patch(layer, _per_head)
    if kind not in LINEARS + _EMBEDDINGS + _SWITCHES:
        return
    set_private_attr(layer, "_matrix", matrix := Matrix.of(layer, dtype))
    if kind in _EMBEDDINGS and matrix:
        patch(layer, _embedding)
    if kind not in _SWITCHES:
        set_private_attr(layer, "_siblings", matrix and MergedLinear([layer], Matmul([matrix])))
        patch(layer, _linear, "__call__" if kind in LINEARS else "as_linear")
    elif matrix:
        group_layer(layer, Matmul([matrix]))
    elif kind is QuantizedSwitchLinear:
        patch(layer, _expanded_experts)


def _fuse_gate(mlp: nn.Module) -> None:
    gate, up, down = (matrix_of(mlp.get(name)) for name in PARTS)
    if not (gate and up and down and gate.joins(up) and gate.outputs == up.outputs):
        return
    if not (activation := gate_of(mlp, gate.inputs, gate.outputs)):
        return
    inner = Matmul([gate, up], activation)
    if type(mlp) is SwitchGLU:
        group_mlp(mlp, GatedExperts(inner, Matmul([down])))
    elif isinstance(mlp.down_proj, LINEARS):
        set_private_attr(mlp, "_inner", inner)
        patch(mlp, _gated)


def _suits(product: Matmul, x: mx.array) -> bool:
    if not product.takes(x):
        return False
    if product.format.mode == "plain":
        return bool(x.size <= MAX_ROWS * x.shape[-1])
    too_large = 2 * product.inputs * max(product.widths) > _MAX_EXPANDED_BYTES
    return bool(too_large or x.size <= MAX_QUANTIZED_ROWS * x.shape[-1])


def _gated(call: Callable[..., mx.array], mlp: Any, x: mx.array, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not _suits(mlp._inner, x):
        return call(mlp, x, *args, **kwargs)
    return mlp.down_proj(*mlp._inner(x))


def _linear(call: Callable[..., mx.array], layer: Any, x: mx.array) -> mx.array:
    siblings: MergedLinear[Matmul] | None = layer._siblings
    if siblings and _suits(siblings.product, x):
        return siblings.output(layer, x)
    if "scales" not in layer:
        return call(layer, x)
    own = siblings and siblings.product.takes(x)
    weight = dequantize(layer._matrix, x) if own else _expanded(layer, x)
    return mx.addmm(layer["bias"], x, weight.T) if "bias" in layer else x @ weight.T


def _embedding(call: Callable[..., mx.array], layer: Any, tokens: mx.array) -> mx.array:
    return embedding_lookup(layer._matrix, tokens) if tokens.size else call(layer, tokens)


def _per_head(_: Callable[..., mx.array], layer: Any, x: mx.array, transpose: bool = True) -> Any:
    """Latent attention's small matrices, which are read in both directions."""
    weight = _expanded(layer, x)
    return x @ (weight.swapaxes(-1, -2) if transpose else weight)


def _expanded_experts(
    _: Callable[..., mx.array],
    layer: Any,
    x: mx.array,
    indices: mx.array,
    sorted_indices: bool = False,
) -> mx.array:
    weight = _expanded(layer, x)
    if "global_scale" in layer:
        weight *= (layer.global_scale[:, None, None] / (448 * 6)).astype(x.dtype)
    y = mx.gather_mm(x, weight.swapaxes(-1, -2), rhs_indices=indices, sorted_indices=sorted_indices)
    return y + layer.bias[indices][..., None, :] if "bias" in layer else y


def _expanded(layer: Any, x: mx.array) -> mx.array:
    # The dependency keeps MLX from expanding a matrix before its input is ready.
    packed = mx.depends(layer["weight"], x)
    scales, biases = layer["scales"], layer.get("biases")
    return mx.dequantize(
        packed, scales, biases, layer.group_size, layer.bits, layer.mode, dtype=x.dtype
    )
