"""Tiny models with real architectures and random weights, one for each kind of layer."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import tokenizers
from mlx.utils import tree_flatten

from launcher.engine.model.mlx_lm_compat import build_model
from launcher.engine.model.weights import cast
from launcher.engine.spec_decode.heads.qwen3_5 import QwenHead

VOCABULARY = 256  # one token for each byte, and no EOS token
FAVOURED_TOKEN = 0  # the draft head's usual guess

_GROUP_SIZE = 64
_BITS = 4
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
_GATED_DELTA = {
    "model_type": "qwen3_5",
    "full_attention_interval": 2,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
}
KINDS: dict[str, dict[str, Any]] = {
    "full attention": {"model_type": "llama"},
    "experts": {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 4,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    },
    "windows and sinks": {
        "model_type": "gpt_oss",
        "num_local_experts": 4,
        "num_experts_per_tok": 4,
        "sliding_window": 48,
    },
    "latent attention": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "kv_lora_rank": 64,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
    },
    "gated delta": _GATED_DELTA,
    "speculation": _GATED_DELTA | {"mtp_num_hidden_layers": 1},
    "Mamba-2": {
        "model_type": "mamba2",
        "num_heads": 4,
        "state_size": 32,
        "conv_kernel": 4,
        "n_groups": 2,
        "use_bias": False,
        "use_conv_bias": True,
        "layer_norm_epsilon": 1e-5,
        "time_step_limit": [0.001, 100.0],
        "time_step_rank": 8,
    },
}
# This model's KV cache is large compared with its weights, so a few requests can exceed a budget.
_SERVED = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def write_models(root: Path, dtype: str) -> tuple[dict[str, Path], Path]:
    """Write a 4-bit model of each kind, and one model to serve. Return their folders.

    The served model is not quantized. The self-test also serves it with mlx-lm's own server, to
    compare speeds, and on CUDA that would spend minutes compiling quantized kernels.
    """
    kinds = {
        kind: _write(root / kind, config, dtype, quantized=True) for kind, config in KINDS.items()
    }
    return kinds, _write(root / "served", _SERVED, dtype, quantized=False)


def _write(folder: Path, changes: dict[str, Any], dtype: str, quantized: bool) -> Path:
    """Write one model with seeded random weights, and a tokenizer."""
    config = _SHARED | changes
    mx.random.seed(0)
    model = build_model(dict(config))
    for module in model.modules():
        # With the initial decay, a recurrent state fades too fast for a fault in it to show.
        if "A_log" in module:
            module.A_log = mx.full(module.A_log.shape, -5.0)
    if config.get("mtp_num_hidden_layers"):
        _add_head(model.language_model, config)
    cast(model, dtype)
    if quantized:
        nn.quantize(model, _GROUP_SIZE, _BITS)
        config["quantization"] = {"group_size": _GROUP_SIZE, "bits": _BITS}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    _write_tokenizer(folder)
    return folder


def _add_head(language_model: nn.Module, config: dict[str, Any]) -> None:
    """Put a random draft head inside a model, which often guesses `FAVOURED_TOKEN`.

    Two rows of the output matrix become large and opposite, so most drafts are one of two tokens.
    """
    language_model.mtp = QwenHead(config)
    matrix = language_model.lm_head.weight
    matrix[FAVOURED_TOKEN] *= 8
    matrix[FAVOURED_TOKEN + 1] = -matrix[FAVOURED_TOKEN]


def _write_tokenizer(folder: Path) -> None:
    """Write a byte-level tokenizer with no merges."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = {piece: token for token, piece in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
