"""Patch a model's linear, embedding and expert layers to run on the matmul kernel.

Each replacement takes the layer's original method as its first argument, `call`.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.activations import MLP_PROJECTIONS, match_activation
from launcher.engine.backends.cpu.matmul import MAX_MATRICES, Matmul, Matrix
from launcher.engine.model.backend import Declined
from launcher.engine.model.merged_linear import MergedLinear, find_siblings
from launcher.engine.model.mlx_lm_compat import (
    MultiLinear,
    QuantizedMultiLinear,
    QuantizedSwitchLinear,
    SwitchGLU,
    SwitchLinear,
)
from launcher.engine.model.patching import patch, set_private_attr

LINEARS = (nn.Linear, nn.QuantizedLinear)
EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
SWITCHES = (SwitchLinear, QuantizedSwitchLinear)
PER_HEAD = (MultiLinear, QuantizedMultiLinear)  # MLA's up-projections

log = logging.getLogger("launcher")


def speed_up_linears(model: nn.Module) -> None:
    """Patch every layer that the kernel takes, and then fuse the gated MLPs."""
    modules = model.modules()
    declined: Counter[str] = Counter()
    for layer in modules:
        if type(layer) in LINEARS + EMBEDDINGS + SWITCHES + PER_HEAD:
            matrix = Matrix.from_layer(layer)
            if isinstance(matrix, Declined):
                declined[matrix.reason] += 1
            else:
                _patch_layer(layer, Matmul([matrix]))
    for reason, count in declined.items():
        log.warning("Warning: %d matrices use MLX's far slower matmul: %s.", count, reason)
    for module in modules:
        _fuse_gated_mlp(module)


def merge_projections(model: nn.Module) -> None:
    """Run the linear layers that share an input, such as q, k and v, as one call."""

    def form_of(layer: nn.Module) -> object:
        matmul = matmul_of(layer)
        return matmul.format if matmul and isinstance(layer, LINEARS) else None

    groups = find_siblings(model, form_of)
    uses = Counter(id(layer) for group in groups for layer in group)
    for group in groups:
        layers = [layer for layer in group if uses[id(layer)] == 1][:MAX_MATRICES]
        if len(layers) > 1:
            matmul = Matmul([layer._cpu_matmul.matrices[0] for layer in layers])
            merged = MergedLinear(layers, matmul)
            for layer in layers:
                set_private_attr(layer, "_cpu_merged", merged)


def matmul_of(layer: object) -> Matmul | None:
    """Return the matmul of a layer that runs on the kernel, else None."""
    return getattr(layer, "__dict__", {}).get("_cpu_matmul")


def matmuls_in(model: nn.Module) -> Iterator[tuple[str, Matmul]]:
    """Yield each matmul that a patched model may run, with the path of its module."""
    for path, module in model.named_modules():
        merged = vars(module).get("_cpu_merged")
        matmul = merged.product if merged else matmul_of(module) or vars(module).get("_cpu_gate_up")
        if matmul:
            yield path, matmul


def _patch_layer(layer: nn.Module, matmul: Matmul) -> None:
    set_private_attr(layer, "_cpu_matmul", matmul)
    set_private_attr(layer, "_cpu_merged", None)
    if isinstance(layer, SWITCHES):
        patch(layer, _switch_linear)
    elif isinstance(layer, PER_HEAD):
        patch(layer, _per_head_linear)
    else:
        patch(layer, _linear, "__call__" if isinstance(layer, LINEARS) else "as_linear")


def _fuse_gated_mlp(mlp: nn.Module) -> None:
    """If `mlp` is a gated MLP, compute its gate, up and activation in one call."""
    matmuls = [matmul_of(mlp.get(name)) for name in MLP_PROJECTIONS]
    matrices = [matmul.matrices[0] for matmul in matmuls if matmul]
    if len(matrices) < len(MLP_PROJECTIONS):
        return
    gate, up, _ = matrices
    has_experts = type(mlp) is SwitchGLU
    is_known = has_experts or isinstance(mlp.down_proj, LINEARS)
    if not is_known or (gate.format, gate.outputs) != (up.format, up.outputs):
        return
    if activation := match_activation(mlp, gate.format.inputs, gate.outputs):
        set_private_attr(mlp, "_cpu_gate_up", Matmul([gate, up], activation))
        patch(mlp, _switch_glu if has_experts else _gated_mlp)


def _linear(call: Callable[..., mx.array], layer: Any, x: mx.array) -> mx.array:
    matmul = layer._cpu_matmul
    if not matmul.accepts(x):
        return call(layer, x)
    return layer._cpu_merged.output(layer, x) if layer._cpu_merged else matmul(x)[0]


def _gated_mlp(
    call: Callable[..., mx.array], mlp: Any, x: mx.array, *args: Any, **kwargs: Any
) -> Any:
    if args or kwargs or not mlp._cpu_gate_up.accepts(x):
        return call(mlp, x, *args, **kwargs)
    return mlp.down_proj(*mlp._cpu_gate_up(x))


def _switch_glu(call: Callable[..., mx.array], mlp: Any, x: mx.array, indices: mx.array) -> Any:
    """Run gated experts without sorting the rows, since the kernel groups them by expert."""
    if not mlp._cpu_gate_up.accepts(x) or x.shape[:-1] != indices.shape[:-1]:
        return call(mlp, x, indices)
    (hidden,) = mlp._cpu_gate_up(x, indices)
    return mlp.down_proj._cpu_matmul(hidden, indices)[0]


def _per_head_linear(
    call: Callable[..., mx.array], layer: Any, x: mx.array, transpose: bool = True
) -> mx.array:
    """Multiply `[batch, heads, tokens, inputs]` by each head's matrix, as if it were an expert."""
    matmul = layer._cpu_matmul
    num_heads = matmul.format.num_experts
    if not (transpose and matmul.accepts(x) and x.shape[-3:-2] == (num_heads,)):
        return call(layer, x, transpose)
    heads = mx.arange(num_heads, dtype=mx.uint32)[:, None]
    return matmul(x, mx.broadcast_to(heads, x.shape[:-1]))[0]


def _switch_linear(
    call: Callable[..., mx.array], layer: Any, x: mx.array, indices: mx.array, **options: Any
) -> mx.array:
    """Run one projection of experts. `x` is `[..., 1, inputs]`, and broadcasts with `indices`."""
    matmul = layer._cpu_matmul
    if not matmul.accepts(x) or x.shape[-2] != 1:
        return call(layer, x, indices, **options)
    shape = mx.broadcast_shapes(x.shape[:-2], indices.shape)
    if x.shape[:-2] != (*shape[:-1], 1):  # the kernel itself repeats a row along the last axis
        x = mx.broadcast_to(x, (*shape, *x.shape[-2:]))
    return matmul(x, mx.broadcast_to(indices, shape)[..., None])[0]
