"""`mx.compile` for the parts of a decode step that keep no state: MLPs, routers and experts.

Attention is left out, since its shapes change with every token. Where compiling is off, as on CPU,
`mx.compile` calls the function as it is, so the same code runs there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.merged_linear import calls_to
from launcher.engine.model.patching import child_modules, patch, set_private_attr

_MOST_ROWS = 8  # each number of rows keeps a trace of each layer, and more hide the host's time


def compile_feed_forwards(model: nn.Module) -> None:
    """A trace refers to the weights, and does not copy them."""
    parts = [c for block in model.layers for c in child_modules(block) if child_modules(c)]
    calls = calls_to(model, filter(callable, parts))
    for module, args, kwargs in {id(call.module): call for call in calls}.values():
        if not kwargs and len(args) == 1 and isinstance(args[0], mx.array):
            compiled = mx.compile(partial(type(module).__call__, module))
            try:
                compiled(*args)
            except (ValueError, RuntimeError):  # it reads an array on the host
                continue
            set_private_attr(module, "_compiled", compiled)
            patch(module, _few_rows)


def is_compiled(module: nn.Module) -> bool:
    return "_compiled" in vars(module)


def _few_rows(
    call: Callable[..., Any], module: nn.Module, x: Any, *args: Any, **kwargs: Any
) -> Any:
    if not (args or kwargs) and x.ndim == 3 and x.shape[0] <= _MOST_ROWS and x.shape[1] == 1:
        return module._compiled(x)
    return call(module, x, *args, **kwargs)
