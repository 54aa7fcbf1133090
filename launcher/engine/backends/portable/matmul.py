"""Merge the projections that share an input, so that they take one of MLX's matmuls."""

import copy
import gc
from collections import Counter
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.portable.cuda_shapes import reshape_matmuls
from launcher.engine.model.merged_linear import MergedLinear, find_siblings
from launcher.engine.model.mlx_lm_compat import QuantizedSwitchLinear, SwitchLinear
from launcher.engine.model.patching import patch, set_private_attr
from launcher.engine.model.weights import parameter_bytes

_OUTPUT_AXIS = {nn.Linear: 0, nn.QuantizedLinear: 0, SwitchLinear: 1, QuantizedSwitchLinear: 1}
_ARRAYS = ("weight", "scales", "biases", "bias")
_ALIGNED = 8  # Metal's fast one-row kernel needs the number of outputs to be a multiple of this


def fuse_projections(model: nn.Module, scratch_bytes: float, on_cuda: bool) -> None:
    """Concatenate the weights of layers that share an input, so that they take one matmul.

    Each layer's arrays become views of the result, so no weight is stored twice. A group is skipped
    if copying it would take more than `scratch_bytes`.
    """
    forms = {id(module): _form(module) for module in model.modules()}
    groups = find_siblings(model, lambda module: forms[id(module)])
    gc.collect()  # the graphs of dry runs would keep the old weights alive
    uses = Counter(id(layer) for group in groups for layer in group)
    for group in groups:
        is_unshared = all(uses[id(layer)] == 1 for layer in group)
        if len(group) > 1 and is_unshared and sum(map(parameter_bytes, group)) <= scratch_bytes:
            _fuse(group, on_cuda)


def is_merged(layer: nn.Module) -> bool:
    """Return whether `fuse_projections` has merged this layer with others."""
    return "_merged" in vars(layer)


def _form(layer: nn.Module) -> tuple[Any, ...] | None:
    """Return what must be equal for layers to be merged, or None if this one cannot be."""
    axis = _OUTPUT_AXIS.get(type(layer))
    if axis is None or layer.weight.shape[axis] % _ALIGNED or layer.get("global_scale") is not None:
        return None
    arrays = [
        (name, str(array.dtype), array.shape[:axis], array.shape[axis + 1 :])
        for name, array in _arrays(layer)
    ]
    return type(layer), getattr(layer, "bits", None), getattr(layer, "mode", None), tuple(arrays)


def _arrays(layer: nn.Module) -> list[tuple[str, mx.array]]:
    return [(name, layer[name]) for name in _ARRAYS if layer.get(name) is not None]


def _fuse(layers: list[nn.Module], on_cuda: bool) -> None:
    """Merge one group of layers."""
    axis = _OUTPUT_AXIS[type(layers[0])]
    fused = copy.copy(layers[0])
    bounds = list(accumulate(layer.weight.shape[axis] for layer in layers[:-1]))
    for name in [name for name, _ in _arrays(fused)]:
        fused[name] = mx.concatenate([layer[name] for layer in layers], axis)
        for layer, view in zip(layers, mx.split(fused[name], bounds, axis), strict=True):
            layer[name] = view
        mx.eval([layer[name] for layer in layers])
        mx.synchronize()
        mx.clear_cache()
    if on_cuda:
        reshape_matmuls(fused)
    siblings = MergedLinear(
        layers, lambda *inputs, **options: mx.split(fused(*inputs, **options), bounds, -1)
    )
    for layer in layers:
        set_private_attr(layer, "_merged", siblings)
        patch(layer, _with_siblings)


def _with_siblings(_: Any, layer: nn.Module, *inputs: mx.array, **options: Any) -> mx.array:
    return layer._merged.output(layer, *inputs, **options)
