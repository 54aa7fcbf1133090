"""Build a model whose weights are lazy arrays: they have shapes, and take no memory."""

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


def from_tensors(folder: Path, tensors: dict[str, mx.array], trust_remote_code: bool) -> nn.Module:
    """Run mlx-lm's own loader, with its `sanitize` and its quantization, on lazy tensors."""
    copies = {key: copy.copy(array) for key, array in tensors.items()}  # `+=` works in place
    with never_evaluating():
        return model_from_tensors(folder, copies, trust_remote_code)


def from_config(config: dict[str, Any]) -> nn.Module:
    """Build a lazy model from config.json alone, when no tensor's header is available."""
    with never_evaluating():
        model = build_model(config)
    apply_config(model, config)
    return model


def apply_config(model: nn.Module, config: dict[str, Any]) -> None:
    """Give a newly built model the dtype and the quantization that its config.json states."""
    model.eval()
    dtype = lookup(config, "dtype", "torch_dtype")
    cast(model, dtype if dtype in ("float16", "float32") else "bfloat16")
    quantize_as_configured(model, config)


def duplicate_head_bytes(model: nn.Module, config: dict[str, Any]) -> int:
    """Return the size of an output head that `from_config` built but a real load would drop.

    Some classes always build a head, and drop it if the checkpoint ties it to the embedding.
    """
    if lookup(config, "tie_word_embeddings") is False:  # configurations leave the default out
        return 0
    holders = [
        module
        for module in model.modules()
        if "lm_head" in module and not hasattr(module.args, "tie_word_embeddings")
    ]
    if not any(hasattr(holder, "tie_word_embeddings") for holder in holders):
        return 0
    return sum(array.nbytes for _, array in tree_flatten(holders[0].lm_head.parameters()))


def quantize_as_configured(model: nn.Module, config: dict[str, Any]) -> None:
    """Quantize the layers that config.json says are quantized, in MLX's or another format."""
    hf_quantization = lookup(config, "quantization_config") or {}
    scheme = config.get("quantization")
    skipped = []
    if not scheme and hf_quantization.get("quant_method") == "mxfp4":
        scheme = _MXFP4
        skipped = hf_quantization.get("modules_to_not_convert", [])
    elif not scheme and hf_quantization.get("quant_method") in ("awq", "gptq"):
        scheme = {
            "group_size": hf_quantization.get("group_size", 128),
            "bits": hf_quantization.get("bits", 4),
        }
        skipped = ["*embed_tokens", "*lm_head", "*.gate"]
    elif not scheme and hf_quantization.get("format", "").endswith("pack-quantized"):
        scheme = compressed_tensors_quantization(hf_quantization)
        skipped = ["*embed_tokens", "*lm_head", "*.gate"]
    if not scheme:
        return
    model_predicate = getattr(model, "quant_predicate", None) or (lambda *_: True)

    def predicate(path: str, module: nn.Module) -> Any:
        if not hasattr(module, "to_quantized") or module.weight.shape[-1] % scheme["group_size"]:
            return False
        if any(fnmatch(path, f"{pattern}*") for pattern in skipped):
            return False
        return scheme[path] if path in scheme else model_predicate(path, module)

    mode = scheme.get("mode", "affine")
    nn.quantize(model, scheme["group_size"], scheme["bits"], mode=mode, class_predicate=predicate)
