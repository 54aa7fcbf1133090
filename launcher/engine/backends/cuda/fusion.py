"""Finding the linear layers that share an input, such as q, k and v, and launching them as one."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from launcher.engine.backends.cuda.linear import LINEARS, Siblings, matrix_of
from launcher.engine.model.hooks import attach, intercepted


def fuse_projections(model: nn.Module) -> None:
    """The weights stay where they are: the kernel takes each matrix by itself."""
    calls: list[tuple[nn.Module, mx.array]] = []

    def record(call: Callable[..., Any], layer: nn.Module, x: mx.array) -> Any:
        calls.append((layer, x))
        return call(layer, x)

    with intercepted([m for m in model.modules() if isinstance(m, LINEARS)], record):
        model(mx.zeros((1, 1), mx.int32), cache=make_prompt_cache(model))
    groups: dict[object, dict[int, nn.Module]] = defaultdict(dict)
    for layer, x in calls:
        if matrix := matrix_of(layer):
            groups[id(x), matrix.format][id(layer)] = layer
    for group in groups.values():
        siblings = Siblings(list(group.values()))
        for layer in group.values():
            attach(layer, "_siblings", siblings)
