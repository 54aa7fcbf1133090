"""Find the sizes that a lazy model's working memory follows from."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.patching import leaf_modules, patched


def widest_layer(model: nn.Module, state: list[Any]) -> tuple[int, mx.array]:
    """Feed two tokens. Return the most bytes that one layer's modules output, and the logits."""
    totals = [0]

    def begin_layer(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        totals.append(0)
        return call(*args, **kwargs)

    def count_output(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        totals[-1] += getattr(output, "nbytes", 0)
        return output

    parts = [leaf for layer in model.layers for leaf in leaf_modules(layer) if callable(leaf)]
    with patched(list(model.layers), begin_layer), patched(parts, count_output):
        logits = model(mx.zeros((1, 2), mx.int32), cache=state)
    return max(totals), logits


def dense_bytes(layer: nn.Module) -> int:
    """Return the size of a layer's quantized linear weights once dequantized to 16 bits."""
    matrices = [leaf for leaf in leaf_modules(layer) if isinstance(leaf, nn.QuantizedLinear)]
    return sum(2 * leaf.weight.size * 32 // leaf.bits for leaf in matrices)
