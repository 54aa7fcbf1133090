"""The multi-token-prediction layer of GLM-4.5 to GLM-5, and of DeepSeek-V3, where it comes from."""

from collections.abc import Callable, Collection

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.patching import set_private_attr
from launcher.engine.spec_decode.heads.base import Config, DecoderHead, Tensors, text_config

_FOLDER_TYPES = {"glm4_moe_lite_mtp": "glm4_moe_lite", "glm_moe_dsa_mtp": "glm_moe_dsa"}
_FOLDER_PREFIXES = ("model.mtp_block.", "model.", "mtp.")
_MODULES = {
    "enorm": "enorm",
    "hnorm": "hnorm",
    "eh_proj": "eh_proj",
    "shared_head.norm": "norm",
    "shared_head_norm": "norm",
}
# Copies of the model's embedding and output matrix, and a table that RoPE computes itself.
_UNUSED = ("embed_tokens.", "shared_head.head.", "lm_head.", "self_attn.rotary_emb.")
_LAYER = "model.layers.0."


class GlmHead(DecoderHead):
    """`eh_proj` over the normed embedding and hidden state, one layer with experts, and a norm."""

    model_types = ("glm4_moe_lite", "glm4_moe", "glm_moe_dsa", "deepseek_v3", "deepseek_v32")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        section = text_config(config)
        width = section["hidden_size"]
        eps = section["rms_norm_eps"]
        self.enorm = nn.RMSNorm(width, eps)
        self.hnorm = nn.RMSNorm(width, eps)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.norm = nn.RMSNorm(width, eps)
        model_type = _FOLDER_TYPES.get(config["model_type"], config["model_type"])
        decoder = {"model_type": model_type, "num_hidden_layers": 1, "first_k_dense_replace": 0}
        set_private_attr(self, "sanitize_layer", self.build_layers(section | decoder).sanitize)

    @staticmethod
    def is_folder(config: Config) -> bool:
        return config.get("model_type") in _FOLDER_TYPES

    @staticmethod
    def is_inside(config: Config, tensor_names: Collection[str]) -> bool:
        return (
            config.get("model_type") in GlmHead.model_types
            and f"{_checkpoint_prefix(config)}eh_proj.weight" in tensor_names
        )

    @property
    def cast_predicate(self) -> Callable[[str], bool]:
        """The router's bias stays in float32, as it does in the model's own layers."""
        return lambda path: "e_score_correction_bias" not in path

    def sanitize(self, tensors: Tensors) -> Tensors:
        """Pick the head's tensors, and let the family's own code convert those of its layer."""
        is_folder = self.is_folder(self.config)
        prefixes = _FOLDER_PREFIXES if is_folder else (_checkpoint_prefix(self.config),)
        as_layer = {}
        for name, array in tensors.items():
            prefix = next(filter(name.startswith, prefixes), None)
            if prefix and not name.removeprefix(prefix).startswith(_UNUSED):
                as_layer[_LAYER + name.removeprefix(prefix)] = array
        own = {}
        for name, array in self.sanitize_layer(as_layer).items():
            module, _, parameter = name.removeprefix(_LAYER).rpartition(".")
            own[f"{_MODULES.get(module, f'layers.0.{module}')}.{parameter}"] = array
        return own

    def predict(
        self, tokens: mx.array, hidden: mx.array, cache: list[object]
    ) -> tuple[mx.array, mx.array]:
        halves = [self.enorm(self.embed(tokens)), self.hnorm(hidden)]
        inputs = self.eh_proj(mx.concatenate(halves, axis=-1))
        is_latent = "kv_lora_rank" in text_config(self.config)
        hidden = self.norm(self.run_layers(inputs, cache, array_mask=is_latent))
        return self.model_logits(hidden), hidden


def _checkpoint_prefix(config: Config) -> str:
    """Return the prefix of the head's tensors: it is stored as one more layer of the model."""
    return f"model.layers.{config.get('num_hidden_layers')}."
