"""Every name that the engine takes from mlx-lm, apart from the layers that `patches/` rewrites.

Check this file first after an upgrade of mlx-lm. Its private functions are looked up when they are
called, so that a renamed one breaks only the feature that needs it.

The engine also relies on behaviour that no import shows. tests/engine/test_fast_paths.py fails if
one of the first three changes:

- Model files import `scaled_dot_product_attention` by name (see `cache_adapters.route_attention`).
- Caches are of exactly the classes below, and have `keys`, `offset`, `max_size`, `keep` or `cache`.
- Linear layers are of exactly the classes below, and MLPs name theirs `gate_proj` and so on.
- `load_model` finds and reads weights through `glob.glob` and `mx.load` (see `loader`).
- Qwen's gated delta layers compute what `cuda/gated_delta.py` does; its test compares the two.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils
from mlx_lm.models import llama
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import (
    ArraysCache,
    CacheList,
    ChunkedKVCache,
    KVCache,
    RotatingKVCache,
    create_attention_mask,
    make_prompt_cache,
)
from mlx_lm.models.gated_delta import compute_g
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.qwen3_5 import GatedDeltaNet
from mlx_lm.models.qwen3_next import Qwen3NextGatedDeltaNet
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchGLU, SwitchLinear
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.utils import load_adapters
from mlx_lm.utils import (
    dequantize_model,
    get_total_parameters,
    load_model,
    quantize_model,
    save_config,
)

from launcher.engine.model import idefics3_text

__all__ = [
    "ArraysCache",
    "CacheList",
    "ChunkedKVCache",
    "DoRALinear",
    "GatedDeltaNet",
    "KVCache",
    "MultiLinear",
    "QuantizedMultiLinear",
    "QuantizedSwitchLinear",
    "Qwen3NextGatedDeltaNet",
    "RotatingKVCache",
    "SwitchGLU",
    "SwitchLinear",
    "build_model",
    "compressed_tensors_quantization",
    "compute_g",
    "create_attention_mask",
    "decode_tagged_floats",
    "dequantize_model",
    "dora_base_weight",
    "get_total_parameters",
    "load_adapters",
    "load_model",
    "make_prompt_cache",
    "model_classes",
    "quantize_model",
    "save_config",
    "scaled_dot_product_attention",
]


def model_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """Return the classes of the model and of its arguments, for the contents of a config.json."""
    if config["model_type"] in idefics3_text.MODEL_TYPES:
        return idefics3_text.model_classes(llama.Model, llama.ModelArgs)
    model_class, args_class = utils._get_classes(config)
    return model_class, args_class


def build_model(config: dict[str, Any]) -> nn.Module:
    """Build mlx-lm's model for the contents of a config.json, with lazy random weights."""
    model_class, args_class = model_classes(config)
    return model_class(args_class.from_dict(config))


def decode_tagged_floats(config: dict[str, Any]) -> dict[str, Any]:
    """Restore the infinities and NaNs that transformers writes to config.json as tagged objects."""
    decoded: dict[str, Any] = utils._decode_tagged_floats(config)
    return decoded


def compressed_tensors_quantization(quantization_config: dict[str, Any]) -> dict[str, Any]:
    """Translate a compressed-tensors `quantization_config` into MLX's group size, bits and mode."""
    scheme: dict[str, Any] = utils._compressed_tensors_quantization(quantization_config)
    return scheme


def dora_base_weight(layer: DoRALinear) -> mx.array:
    """Return the dequantized weight of the linear layer that a DoRA layer wraps."""
    return layer._dequantized_weight()
