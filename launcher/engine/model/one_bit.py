"""Keep weights of one bit away from MLX's CUDA kernels, which begin at two bits.

For one bit, `mx.quantize` and `mx.dequantize` launch nothing there, and return uninitialized memory
without an error. mlx-lm calls them while it loads MLA's projections or a DoRA adapter.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.patching import leaf_modules, patch

_BITS_ARGUMENT = {"quantize": 2, "dequantize": 4}  # its index, when it is not given by name


@cache
def convert_one_bit_on_cpu() -> None:
    """Patch `mx.quantize` and `mx.dequantize`, once for the process, if MLX has CUDA."""
    if mx.cuda.is_available():
        for name, index in _BITS_ARGUMENT.items():
            patch(mx, partial(_on_cpu_if_one_bit, index), name)


def has_one_bit_weights(model: nn.Module) -> bool:
    return any("scales" in leaf and getattr(leaf, "bits", 0) == 1 for leaf in leaf_modules(model))


def _on_cpu_if_one_bit(index: int, call: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if (args[index] if index < len(args) else options.get("bits")) == 1:
        options["stream"] = mx.cpu
    return call(*args, **options)
