"""Run layers of experts as grouped matmuls. The model's own router still chooses the experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda.matmul import Matmul
from launcher.engine.backends.cuda.moe_router import ExpertGroups, group_by_expert
from launcher.engine.model.patching import patch, set_private_attr


@dataclass(eq=False)
class GatedExperts:
    """The experts of a SwitchGLU, as two grouped matmuls."""

    inner: Matmul  # the gate and up projections, with the activation
    outer: Matmul  # the down projection
    next_groups: ExpertGroups | None = None  # from a router that has grouped its choices already

    def __call__(self, x: mx.array, groups: ExpertGroups) -> mx.array:
        return self.outer.by_expert(self.inner.by_expert(x, groups), groups)


def patch_switch_linear(layer: nn.Module, matmul: Matmul) -> None:
    """Patch a SwitchLinear or QuantizedSwitchLinear to run as a grouped matmul."""
    set_private_attr(layer, "_product", matmul)
    patch(layer, _switch_linear)


def patch_switch_glu(mlp: nn.Module, experts: GatedExperts) -> None:
    """Patch a SwitchGLU to run as two grouped matmuls that share one grouping of the tokens."""
    set_private_attr(mlp, "_experts", experts)
    patch(mlp, _switch_glu)


def _switch_glu(call: Callable[..., mx.array], mlp: Any, x: mx.array, indices: mx.array) -> Any:
    experts: GatedExperts = mlp._experts
    groups, experts.next_groups = experts.next_groups, None
    if x.shape[:-1] != indices.shape[:-1] or not experts.inner.accepts(x):
        return call(mlp, x, indices)
    if not groups or groups.choices is not indices:
        groups = group_by_expert(indices, mlp.down_proj.num_experts)
    return experts(x, groups)


def _switch_linear(
    _: Callable[..., mx.array],
    layer: Any,
    x: mx.array,
    indices: mx.array,
    sorted_indices: bool = False,
) -> mx.array:
    """Multiply `x` by the experts in `indices`.

    As in `mx.gather_mm`, the leading axes of `x` are broadcast against `indices`.
    """
    matmul: Matmul = layer._product
    *batch_shape, num_rows, num_inputs = x.shape
    shape = mx.broadcast_shapes(batch_shape, indices.shape)
    if not x.size or not indices.size:
        return mx.zeros((*shape, num_rows, *matmul.widths), x.dtype)
    if num_rows > 1 or tuple(batch_shape) != (*shape[:-1], 1):
        x = mx.broadcast_to(x, (*shape, num_rows, num_inputs))
    groups = group_by_expert(
        mx.broadcast_to(indices[..., None], (*shape, num_rows)), layer.num_experts
    )
    return matmul.by_expert(x.astype(matmul.format.dtype), groups).astype(x.dtype)
