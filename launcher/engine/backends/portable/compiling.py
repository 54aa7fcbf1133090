"""Apply `mx.compile` to the stateless parts of a decode step: MLPs, routers and experts.

Attention is left out, since its shapes change with every token. Where compiling is off, as on the
CPU, `mx.compile` calls the function unchanged, so the same code runs there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.merged_linear import calls_to
from launcher.engine.model.patching import child_modules, patch, set_private_attr

# Each shape keeps a trace of each layer, and with more tokens the host's time is hidden.
_MAX_TOKENS = 8


def compile_feed_forwards(model: nn.Module) -> None:
    """Compile each composite child of a block that takes a single array.

    A trace refers to the weights, and does not copy them.
    """
    parts = [
        child for block in model.layers for child in child_modules(block) if child_modules(child)
    ]
    calls = calls_to(model, filter(callable, parts))
    for module, args, kwargs in {id(call.module): call for call in calls}.values():
        if not kwargs and len(args) == 1 and isinstance(args[0], mx.array):
            compiled = mx.compile(partial(type(module).__call__, module))
            try:
                compiled(*args)
            except (ValueError, RuntimeError):  # it reads an array on the host
                continue
            set_private_attr(module, "_compiled", compiled)
            patch(module, _call_compiled)


def is_compiled(module: nn.Module) -> bool:
    """Return whether `compile_feed_forwards` has compiled this module."""
    return "_compiled" in vars(module)


def _call_compiled(
    call: Callable[..., Any], module: nn.Module, x: Any, *args: Any, **kwargs: Any
) -> Any:
    """Use the compiled function for a few tokens, and the original otherwise."""
    if not (args or kwargs) and x.ndim == 3 and x.shape[0] * x.shape[1] <= _MAX_TOKENS:
        return module._compiled(x)
    return call(module, x, *args, **kwargs)
