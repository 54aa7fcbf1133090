"""Stand in for the MLX functions that are slowest on CPU, while a model builds its graph.

Each takes MLX's function as its first argument, and leaves unusual input to it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cpu.kernel import FLOAT_TYPES, kernel_for

Function = Callable[..., mx.array]


def rms_norm(stock: Function, x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    shape, dtype = x.shape, x.dtype
    weight_dtype = dtype if weight is None else weight.dtype
    is_usual = dtype in FLOAT_TYPES and weight_dtype in FLOAT_TYPES and x.size
    if not is_usual or (weight is not None and weight.shape != shape[-1:]):
        return stock(x, weight, eps)
    output_dtype = dtype if dtype == weight_dtype else mx.float32
    types = FLOAT_TYPES[dtype], FLOAT_TYPES[weight_dtype], FLOAT_TYPES[output_dtype]
    scalars = *types, x.size // shape[-1], shape[-1], float(eps)
    return kernel_for("rms_norm", scalars, ((shape, output_dtype),))(x, weight)[0]


def layer_norm(
    stock: Function, x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float
) -> mx.array:
    forms = {(array.dtype, array.shape) for array in (weight, bias) if array is not None}
    if not (x.dtype in FLOAT_TYPES and x.size and forms <= {(x.dtype, x.shape[-1:])}):
        return stock(x, weight, bias, eps)
    scalars = FLOAT_TYPES[x.dtype], x.size // x.shape[-1], x.shape[-1], float(eps)
    return kernel_for("layer_norm", scalars, ((x.shape, x.dtype),))(x, weight, bias)[0]


def rope(
    stock: Function,
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
) -> mx.array:
    shape = a.shape
    offsets = offset if isinstance(offset, mx.array) else mx.array(offset)
    is_usual = (
        a.dtype in FLOAT_TYPES
        and len(shape) >= 3
        and a.size
        and dims in range(2, shape[-1] + 1, 2)
        and offsets.size in (1, shape[0])
        and (base is not None if freqs is None else freqs.shape == (dims // 2,))
    )
    if not is_usual:
        options = {"traditional": traditional, "base": base, "scale": scale, "freqs": freqs}
        return stock(a, dims, offset=offset, **options)
    scalars = (
        *(FLOAT_TYPES[a.dtype], shape[0], math.prod(shape[1:-2]), *shape[-2:], offsets.size),
        *(int(dims), bool(traditional), float(base or 1), float(scale)),
    )
    wavelengths = None if freqs is None else freqs.astype(mx.float32)
    kernel = kernel_for("rope", scalars, ((shape, a.dtype),))
    return kernel(a, offsets.astype(mx.int32), wavelengths)[0]


def _elementwise(name: str, stock: Function, x: Any) -> mx.array:
    if not (isinstance(x, mx.array) and x.dtype in FLOAT_TYPES and x.size):
        return stock(x)
    return kernel_for(name, (FLOAT_TYPES[x.dtype], x.size), ((x.shape, x.dtype),))(x)[0]


# For each function: the module that has it, its name, MLX's own, and ours.
REPLACEMENTS = [
    (owner, name, getattr(owner, name), partial(replacement, getattr(owner, name)))
    for owner, name, replacement in (
        (mx.fast, "rms_norm", rms_norm),
        (mx.fast, "layer_norm", layer_norm),
        (mx.fast, "rope", rope),
        (mx, "sigmoid", partial(_elementwise, "map_sigmoid")),
        (mx, "tanh", partial(_elementwise, "map_tanh")),
        (nn, "gelu", partial(_elementwise, "map_gelu")),
        (nn, "gelu_approx", partial(_elementwise, "map_gelu_approx")),
    )
]


def with_fast_operations(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a module with the replacements in force. Models look MLX's functions up as they run."""
    previous = [getattr(owner, name) for owner, name, _, _ in REPLACEMENTS]
    for owner, name, _, replacement in REPLACEMENTS:
        setattr(owner, name, replacement)
    try:
        return call(*args, **kwargs)
    finally:
        for (owner, name, _, _), function in zip(REPLACEMENTS, previous, strict=True):
            setattr(owner, name, function)
