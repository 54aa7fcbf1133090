"""Stock matrix products, and fewer of them."""

import copy
import gc
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.merged_linear import MergedLinear, find_siblings
from launcher.engine.model.mlx_lm_compat import QuantizedSwitchLinear, SwitchLinear
from launcher.engine.model.patching import patch, set_private_attr
from launcher.engine.model.weights import parameter_bytes

_OUTPUT_AXIS = {nn.Linear: 0, nn.QuantizedLinear: 0, SwitchLinear: 1, QuantizedSwitchLinear: 1}
_ARRAYS = ("weight", "scales", "biases", "bias")
_ALIGNED = 8  # Metal's fast kernel for one row needs a multiple of so many outputs
_SHARING_ROWS = 8  # on CUDA, fewer rows than this each read the matrix for themselves
_WIDE = 40_000  # outputs of all rows, above which that is slower than padding to so many rows


def fuse_projections(model: nn.Module, scratch_bytes: float, flatten: bool) -> None:
    """Join the matrices that share an input. Each layer's own arrays become views of the result."""
    forms = {id(module): _form(module) for module in model.modules()}
    groups = find_siblings(model, lambda module: forms[id(module)])
    gc.collect()  # the graphs of trial passes would keep the old arrays
    uses = Counter(id(layer) for group in groups for layer in group)
    for group in groups:
        once = all(uses[id(layer)] == 1 for layer in group)
        if len(group) > 1 and once and sum(map(parameter_bytes, group)) <= scratch_bytes:
            _fuse(group, flatten)


def is_joined(layer: nn.Module) -> bool:
    return "_joined" in vars(layer)


def flatten_inputs(model: nn.Module) -> None:
    """On CUDA, MLX reads a quantized matrix again for each entry of its input's leading axes."""
    for module in model.modules():
        if type(module) is nn.QuantizedLinear:
            patch(module, _as_matrix)
        elif type(module) is nn.QuantizedEmbedding:
            patch(module, _as_matrix, "as_linear")


def _as_matrix(call: Callable[..., mx.array], layer: nn.Module, x: mx.array) -> mx.array:
    rows = x.size // x.shape[-1]
    if 1 < rows < _SHARING_ROWS and layer.bits in (4, 8) and rows * len(layer.weight) > _WIDE:
        padded = mx.pad(x.reshape(rows, -1), [(0, _SHARING_ROWS - rows), (0, 0)])
        return call(layer, padded)[:rows].reshape(*x.shape[:-1], -1)
    if x.ndim < 3 or rows == x.shape[-2]:
        return call(layer, x)
    return call(layer, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def _form(layer: nn.Module) -> tuple[Any, ...] | None:
    axis = _OUTPUT_AXIS.get(type(layer))
    if axis is None or layer.weight.shape[axis] % _ALIGNED or layer.get("global_scale") is not None:
        return None
    arrays = [(n, str(a.dtype), a.shape[:axis], a.shape[axis + 1 :]) for n, a in _arrays(layer)]
    return type(layer), getattr(layer, "bits", None), getattr(layer, "mode", None), tuple(arrays)


def _arrays(layer: nn.Module) -> list[tuple[str, mx.array]]:
    return [(name, layer[name]) for name in _ARRAYS if layer.get(name) is not None]


def _fuse(layers: list[nn.Module], flatten: bool) -> None:
    axis, fused = _OUTPUT_AXIS[type(layers[0])], copy.copy(layers[0])
    bounds = list(accumulate(layer.weight.shape[axis] for layer in layers[:-1]))
    for name in [name for name, _ in _arrays(fused)]:
        fused[name] = mx.concatenate([layer[name] for layer in layers], axis)
        for layer, view in zip(layers, mx.split(fused[name], bounds, axis), strict=True):
            layer[name] = view
        mx.eval([layer[name] for layer in layers])
        mx.synchronize()
        mx.clear_cache()
    if flatten:
        flatten_inputs(fused)
    siblings = MergedLinear(
        layers, lambda *a, **options: mx.split(fused(*a, **options), bounds, -1)
    )
    for layer in layers:
        set_private_attr(layer, "_joined", siblings)
        patch(layer, _with_siblings)


def _with_siblings(_: Any, layer: nn.Module, *inputs: mx.array, **options: Any) -> mx.array:
    return layer._joined.output(layer, *inputs, **options)
