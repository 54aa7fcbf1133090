"""Recognize what a module computes by running its code on test values.

The names of a class and its children do not prove what it computes. The children are replaced by
stubs and the module runs on the CPU, so no weight is read and no MLX kernel has to compile.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Stub = Callable[..., Floats]


def run_trial(module: nn.Module, stubs: Mapping[str, Stub], *args: Floats) -> Floats | None:
    """Call a copy of `module` whose children are `stubs`, and return its output.

    Return None if the module cannot be called that way. A stub rejects its input by raising
    ValueError.
    """
    module_copy = copy.copy(module)
    for name, stub in stubs.items():
        module_copy[name] = lambda *inputs, call=stub: mx.array(call(*map(np.array, inputs)))
    try:
        with mx.stream(mx.cpu), compile_disabled():
            result = module_copy(*map(mx.array, args))
            return np.array(result.astype(mx.float32))
    except (AttributeError, TypeError, ValueError):
        return None


def stub_layer(expected_input: Floats, output: Floats) -> Stub:
    """Return a stub that gives `output` if its input is `expected_input`, in any shape."""

    def stand_in(x: Floats) -> Floats:
        if not np.array_equal(x.ravel(), expected_input.ravel()):
            raise ValueError("The layer's input was changed on the way.")
        return output.reshape(*x.shape[:-1], -1)

    return stand_in


@cache
def random_values(seed: int, *shape: int) -> Floats:
    """Return reproducible values from a standard normal distribution."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def is_close(result: Floats | None, expected: Floats, magnitude: Any = 1) -> bool:
    """Return whether `result` equals `expected` within float32's rounding at this magnitude."""
    if result is None or result.shape != expected.shape:
        return False
    return bool((abs(result - expected) <= 2e-5 * magnitude).all())


@contextmanager
def compile_disabled() -> Iterator[None]:
    """Disable `mx.compile`, and restore its previous state afterwards.

    MLX has no getter for that state, so a compiled function is called twice: if compiling is
    enabled, its Python runs only once.
    """
    runs: list[None] = []

    def count(x: mx.array) -> mx.array:
        runs.append(None)
        return x

    compiled = mx.compile(count)
    compiled(compiled(mx.array(0)))
    was_enabled = len(runs) == 1
    mx.disable_compile()
    try:
        yield
    finally:
        if was_enabled:
            mx.enable_compile()
