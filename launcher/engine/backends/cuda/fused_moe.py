"""Layers of experts, as products grouped by expert. Whatever router chose the experts stays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda.matmul import Matmul
from launcher.engine.backends.cuda.moe_router import ExpertGroups, group
from launcher.engine.model.patching import patch, set_private_attr


@dataclass(frozen=True)
class GatedExperts:
    inner: Matmul  # gate, up and the activation
    outer: Matmul

    def __call__(self, x: mx.array, batches: ExpertGroups) -> mx.array:
        return self.outer.by_expert(self.inner.by_expert(x, batches), batches)


def group_layer(layer: nn.Module, product: Matmul) -> None:
    set_private_attr(layer, "_product", product)
    patch(layer, _switch_linear)


def group_mlp(mlp: nn.Module, experts: GatedExperts) -> None:
    set_private_attr(mlp, "_experts", experts)
    patch(mlp, _switch_glu)


def _switch_glu(call: Callable[..., mx.array], mlp: Any, x: mx.array, indices: mx.array) -> Any:
    experts: GatedExperts = mlp._experts
    if x.shape[:-1] != indices.shape[:-1] or not experts.inner.takes(x):
        return call(mlp, x, indices)
    return experts(x, group(indices, mlp.down_proj.num_experts))


def _switch_linear(
    _: Callable[..., mx.array],
    layer: Any,
    x: mx.array,
    indices: mx.array,
    sorted_indices: bool = False,
) -> mx.array:
    """As in `mx.gather_mm`, the leading axes of `x` are broadcast against `indices`."""
    product: Matmul = layer._product
    *leading, rows, inputs = x.shape
    shape = mx.broadcast_shapes(leading, indices.shape)
    if not x.size or not indices.size:
        return mx.zeros((*shape, rows, *product.widths), x.dtype)
    if rows > 1 or tuple(leading) != (*shape[:-1], 1):
        x = mx.broadcast_to(x, (*shape, rows, inputs))
    batches = group(mx.broadcast_to(indices[..., None], (*shape, rows)), layer.num_experts)
    return product.by_expert(x.astype(product.format.dtype), batches).astype(x.dtype)
