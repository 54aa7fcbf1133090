"""Building a model whose weights are lazy arrays: they have shapes, and take no memory."""

import copy
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher.engine.model.loader import model_from_tensors
from launcher.engine.model.meta_tensors import never_evaluating
from launcher.engine.model.mlx_lm_compat import build_model, compressed_tensors_quantization
from launcher.engine.model.weights import cast
from launcher.engine.sizing.config import lookup

_MXFP4 = {"group_size": 32, "bits": 4, "mode": "mxfp4"}


def from_tensors(folder: Path, tensors: dict[str, mx.array], trust: bool) -> nn.Module:
    """Run mlx-lm's own loader, with its `sanitize` and its quantization, on lazy tensors."""
    copies = {key: copy.copy(array) for key, array in tensors.items()}  # `+=` works in place
    with never_evaluating():
        return model_from_tensors(folder, copies, trust)


def from_config(config: dict[str, Any]) -> nn.Module:
    with never_evaluating():
        model = build_model(config)
    model.eval()
    dtype = lookup(config, "dtype", "torch_dtype")
    cast(model, dtype if dtype in ("float16", "float32") else "bfloat16")
    _quantize(model, config)
    return model


def duplicate_head_bytes(model: nn.Module, config: dict[str, Any]) -> int:
    """Some classes always build an output head, and drop it when the checkpoint has none."""
    if lookup(config, "tie_word_embeddings") is False:  # configurations leave the default out
        return 0
    holders = [
        m for m in model.modules() if "lm_head" in m and not hasattr(m.args, "tie_word_embeddings")
    ]
    if not any(hasattr(holder, "tie_word_embeddings") for holder in holders):
        return 0
    return sum(array.nbytes for _, array in tree_flatten(holders[0].lm_head.parameters()))


def _quantize(model: nn.Module, config: dict[str, Any]) -> None:
    foreign = lookup(config, "quantization_config") or {}
    scheme, skipped = config.get("quantization"), []
    if not scheme and foreign.get("quant_method") == "mxfp4":
        scheme, skipped = _MXFP4, foreign.get("modules_to_not_convert", [])
    elif not scheme and foreign.get("quant_method") in ("awq", "gptq"):
        scheme = {"group_size": foreign.get("group_size", 128), "bits": foreign.get("bits", 4)}
        skipped = ["*embed_tokens", "*lm_head", "*.gate"]
    elif not scheme and foreign.get("format", "").endswith("pack-quantized"):
        scheme = compressed_tensors_quantization(foreign)
        skipped = ["*embed_tokens", "*lm_head", "*.gate"]
    if not scheme:
        return
    own_choice = getattr(model, "quant_predicate", None) or (lambda *_: True)

    def choose(path: str, module: nn.Module) -> Any:
        if not hasattr(module, "to_quantized") or module.weight.shape[-1] % scheme["group_size"]:
            return False
        if any(fnmatch(path, f"{pattern}*") for pattern in skipped):
            return False
        return scheme[path] if path in scheme else own_choice(path, module)

    mode = scheme.get("mode", "affine")
    nn.quantize(model, scheme["group_size"], scheme["bits"], mode=mode, class_predicate=choose)
