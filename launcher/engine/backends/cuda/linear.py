"""Patch a model's linear, embedding and expert layers to run on the CUDA matmul kernels.

The kernels read the weights once for all rows of the input. MLX's quantized matmul reads them once
for each row of a `[rows, 1, width]` batch, and its kernel for larger inputs takes a minute to
compile for each tile size. The patched layers use neither.

Each replacement takes the layer's original method as its first argument, `call`.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.activations import MLP_PROJECTIONS, match_activation
from launcher.engine.backends.cuda.dequantize import dequantize, embedding_lookup
from launcher.engine.backends.cuda.formats import Matrix
from launcher.engine.backends.cuda.fused_moe import (
    GatedExperts,
    patch_switch_glu,
    patch_switch_linear,
)
from launcher.engine.backends.cuda.gated_activation import activate
from launcher.engine.backends.cuda.matmul import Matmul
from launcher.engine.backends.cuda.moe_block import fuse_routing
from launcher.engine.backends.cuda.sigmoid_router import fuse_sigmoid_router
from launcher.engine.model.merged_linear import MergedLinear
from launcher.engine.model.mlx_lm_compat import (
    MultiLinear,
    QuantizedMultiLinear,
    QuantizedSwitchLinear,
    SwitchGLU,
    SwitchLinear,
)
from launcher.engine.model.patching import patch, set_private_attr
from launcher.engine.model.weights import dequantized, dtype_of
from launcher.settings.sizes import MIB

# Inputs with more rows go to cuBLAS. The limit is higher for a quantized matrix, because cuBLAS
# needs it dequantized first.
MAX_ROWS = 128
MAX_QUANTIZED_ROWS = 384
# A larger matrix, such as the LM head, is never dequantized whole.
_MAX_DEQUANTIZED_BYTES = 512 * MIB

LINEARS = (nn.Linear, nn.QuantizedLinear)
_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
_SWITCHES = (SwitchLinear, QuantizedSwitchLinear)


def speed_up_linears(model: nn.Module, dtype: mx.Dtype | None = None) -> None:
    """Patch every layer that has a kernel, then fuse gated MLPs, then fuse MoE routing.

    Each pass builds on the one before. `dtype` is the activations' type, by default the type of
    most of the parameters.
    """
    modules = model.modules()
    dtype = dtype or getattr(mx, dtype_of(model))
    for module in modules:
        _speed_up_layer(module, dtype)
    for module in modules:
        _fuse_gated_mlp(module)
    for module in modules:
        fuse_routing(module)
        fuse_sigmoid_router(module, dtype)


def matrix_of(layer: nn.Module | None) -> Matrix | None:
    """Return the weights of a layer that runs on the kernels, else None."""
    return getattr(layer, "_matrix", None)


def _speed_up_layer(layer: nn.Module, dtype: mx.Dtype) -> None:
    """Patch one layer if it is a linear layer, an embedding or a layer of experts."""
    layer_type = type(layer)
    if layer_type in (MultiLinear, QuantizedMultiLinear):
        matrix = Matrix.from_layer(layer, dtype)
        set_private_attr(layer, "_product", matrix and Matmul([matrix]))
        patch(layer, _per_head_linear)
    if layer_type not in LINEARS + _EMBEDDINGS + _SWITCHES:
        return
    matrix = Matrix.from_layer(layer, dtype)
    set_private_attr(layer, "_matrix", matrix)
    if layer_type in _EMBEDDINGS and matrix:
        patch(layer, _embedding)
    if layer_type not in _SWITCHES:
        set_private_attr(layer, "_siblings", matrix and MergedLinear([layer], Matmul([matrix])))
        patch(layer, _linear, "__call__" if layer_type in LINEARS else "as_linear")
    elif matrix:
        patch_switch_linear(layer, Matmul([matrix]))
    elif layer_type is QuantizedSwitchLinear:
        patch(layer, _dequantized_experts)


def _fuse_gated_mlp(mlp: nn.Module) -> None:
    """If `mlp` is a gated MLP, compute its gate, up and activation in one launch."""
    gate, up, down = (matrix_of(mlp.get(name)) for name in MLP_PROJECTIONS)
    if not (gate and up and down and gate.can_merge_with(up) and gate.outputs == up.outputs):
        return
    activation = match_activation(mlp, gate.inputs, gate.outputs)
    if not activation:
        return
    gate_up = Matmul([gate, up], activation)
    if type(mlp) is SwitchGLU:
        patch_switch_glu(mlp, GatedExperts(gate_up, Matmul([down])))
    elif isinstance(mlp.down_proj, LINEARS):
        set_private_attr(mlp, "_inner", gate_up)
        set_private_attr(mlp, "_activation", activation)
        patch(mlp, _gated_mlp)


def _should_use_kernel(matmul: Matmul, x: mx.array) -> bool:
    """Return whether `x` should go to the matmul kernel rather than to cuBLAS."""
    if not matmul.accepts(x):
        return False
    if matmul.format.mode == "plain":
        return bool(x.size <= MAX_ROWS * x.shape[-1])
    too_large = 2 * matmul.inputs * max(matmul.widths) > _MAX_DEQUANTIZED_BYTES
    return bool(too_large or x.size <= MAX_QUANTIZED_ROWS * x.shape[-1])


def _gated_mlp(
    call: Callable[..., mx.array], mlp: Any, x: mx.array, *args: Any, **kwargs: Any
) -> Any:
    """Run a gated MLP with its fused gate and up projections."""
    if args or kwargs or not mlp._inner.accepts(x):
        return call(mlp, x, *args, **kwargs)
    if _should_use_kernel(mlp._inner, x):
        return mlp.down_proj(*mlp._inner(x))
    return mlp.down_proj(activate(mlp._activation, mlp.gate_proj(x), mlp.up_proj(x)))


def _linear(call: Callable[..., mx.array], layer: Any, x: mx.array) -> mx.array:
    """Run a linear layer on the matmul kernel, or else on cuBLAS with dequantized weights."""
    siblings: MergedLinear[Matmul] | None = layer._siblings
    if siblings and _should_use_kernel(siblings.product, x):
        return siblings.output(layer, x)
    if "scales" not in layer:
        return call(layer, x)
    # The input has too many rows for the matmul kernel, or a dtype or format that no kernel takes.
    has_kernel = siblings and siblings.product.accepts(x)
    weight = dequantize(layer._matrix, x) if has_kernel else dense_weight(layer, x)
    return mx.addmm(layer["bias"], x, weight.T) if "bias" in layer else x @ weight.T


def _embedding(call: Callable[..., mx.array], layer: Any, tokens: mx.array) -> mx.array:
    return embedding_lookup(layer._matrix, tokens) if tokens.size else call(layer, tokens)


def _per_head_linear(
    call: Callable[..., mx.array], layer: Any, x: mx.array, transpose: bool = True
) -> Any:
    """Run MLA's per-head matrices. The kernel takes the absorbed form: one row for each head."""
    matmul: Matmul | None = layer._product
    if matmul and transpose and x.shape[-3:-1] == (len(layer.weight), 1) and matmul.accepts(x):
        return matmul.by_head(x)
    weight = dense_weight(layer, x)
    return x @ (weight.swapaxes(-1, -2) if transpose else weight)


def _dequantized_experts(
    _: Callable[..., mx.array],
    layer: Any,
    x: mx.array,
    indices: mx.array,
    sorted_indices: bool = False,
) -> mx.array:
    """Run a quantized layer of experts that no kernel takes, by dequantizing all of it."""
    weight = dense_weight(layer, x)
    if "global_scale" in layer:  # nvfp4: 448 and 6 are the largest E4M3 and E2M1 numbers
        weight *= (layer.global_scale[:, None, None] / (448 * 6)).astype(x.dtype)
    y = mx.gather_mm(x, weight.swapaxes(-1, -2), rhs_indices=indices, sorted_indices=sorted_indices)
    return y + layer.bias[indices][..., None, :] if "bias" in layer else y


def dense_weight(layer: Any, x: mx.array) -> mx.array:
    """Return a layer's weights. Quantized ones get the dtype of `x`, by MLX's operations."""
    if "scales" not in layer:
        return layer["weight"]
    # The dependency keeps MLX from dequantizing a matrix before its input is ready.
    packed = mx.depends(layer["weight"], x)
    return dequantized(layer, packed, layer["scales"], layer.get("biases"), x.dtype)
