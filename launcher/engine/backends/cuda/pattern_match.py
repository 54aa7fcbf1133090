"""Learning what a module computes. Names prove nothing, so its own code is run on trial values.

Its children are replaced by stand-ins, and it runs on the CPU: no weight is read, and no kernel of
MLX's has to compile.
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
StandIn = Callable[..., Floats]


def run_trial(module: nn.Module, stand_ins: Mapping[str, StandIn], *args: Floats) -> Floats | None:
    """The module's result, or None if it cannot be called so. Stand-ins refuse with ValueError."""
    twin = copy.copy(module)
    for name, stand_in in stand_ins.items():
        twin[name] = lambda *given, call=stand_in: mx.array(call(*map(np.array, given)))
    try:
        with mx.stream(mx.cpu), _uncompiled():
            result = twin(*map(mx.array, args))
            return np.array(result.astype(mx.float32))
    except (AttributeError, TypeError, ValueError):
        return None


def answering(expected: Floats, answer: Floats) -> StandIn:
    """A stand-in for a layer that must be given `expected`, in any shape."""

    def stand_in(x: Floats) -> Floats:
        if not np.array_equal(x.ravel(), expected.ravel()):
            raise ValueError("The layer's input was changed on the way.")
        return answer.reshape(*x.shape[:-1], -1)

    return stand_in


@cache
def noise(seed: int, *shape: int) -> Floats:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def agree(result: Floats | None, expected: Floats, size: Any = 1) -> bool:
    """Within float32's rounding, for terms of this size."""
    if result is None or result.shape != expected.shape:
        return False
    return bool((abs(result - expected) <= 2e-5 * size).all())


@contextmanager
def _uncompiled() -> Iterator[None]:
    """MLX does not tell whether compiling is on. If it is, a function's Python runs only once."""
    runs: list[None] = []

    def count(x: mx.array) -> mx.array:
        runs.append(None)
        return x

    compiled = mx.compile(count)
    compiled(compiled(mx.array(0)))
    mx.disable_compile()
    try:
        yield
    finally:
        if len(runs) == 1:
            mx.enable_compile()
