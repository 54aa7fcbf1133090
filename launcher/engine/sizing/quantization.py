"""Name a model's quantization format, and quantize a lazy model as `mlx_lm.convert` would."""

import io
from collections import Counter
from contextlib import redirect_stdout
from typing import Any

import mlx.nn as nn

from launcher.engine.model.convert import cast_as_configured
from launcher.engine.model.mlx_lm_compat import dequantize_model, quantize_model
from launcher.engine.model.patching import leaf_modules


def convert(model: nn.Module, config: dict[str, Any], bits: int) -> None:
    """Quantize a lazy model to `bits`.

    Affine weights are first dequantized, to stand for the original model's. Formats such as MXFP4
    are left as they are, as in mlx-lm.
    """
    if {leaf.mode for leaf in _quantized_leaves(model)} == {"affine"}:
        dequantize_model(model)
    cast_as_configured(model, config)
    with redirect_stdout(io.StringIO()):
        quantize_model(model, {}, None, bits)


def format_of(model: nn.Module) -> str | None:
    """Return the format of most quantized weights, such as "4-bit" or "mxfp4", or None."""
    sizes: Counter[str] = Counter()
    for leaf in _quantized_leaves(model):
        sizes[f"{leaf.bits}-bit" if leaf.mode == "affine" else leaf.mode] += leaf.weight.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


def _quantized_leaves(model: nn.Module) -> list[nn.Module]:
    return [leaf for leaf in leaf_modules(model) if "scales" in leaf and hasattr(leaf, "mode")]
