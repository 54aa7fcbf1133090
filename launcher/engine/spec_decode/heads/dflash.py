"""DFlash drafters, which fill in a whole block of masked tokens in one pass."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.patching import set_private_attr
from launcher.engine.spec_decode.heads.base import BlockHead, Config, Tensors


class DFlashHead(BlockHead):
    """Qwen3 layers, whose KV is projected from the outputs of several of the model's layers."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        options = config | config["dflash_config"]
        set_private_attr(self, "options", options)
        if options.get("attention_sink_bias"):
            raise ValueError("attention sinks are not supported in a DFlash drafter")
        width = config["hidden_size"]
        eps = config["rms_norm_eps"]
        self.fc = nn.Linear(len(options["target_layer_ids"]) * width, width, bias=False)
        self.hidden_norm = nn.RMSNorm(width, eps)
        self.norm = nn.RMSNorm(width, eps)
        self.build_layers(config | {"model_type": "qwen3", "tie_word_embeddings": True})
        self.block_size = options.get("block_size", 16)
        self.mask_token = options["mask_token_id"]
        self.is_causal = bool(options.get("causal", options.get("is_causal")))

    @staticmethod
    def is_folder(config: Config) -> bool:
        return "dflash_config" in config

    def expected_of_model(self) -> Mapping[str, Any]:
        num_layers = self.options.get("num_target_layers")
        depth = {"num_hidden_layers": num_layers} if num_layers else {}
        return {**super().expected_of_model(), **depth}

    def sanitize(self, tensors: Tensors) -> Tensors:
        own = {name.removeprefix("model."): array for name, array in tensors.items()}
        if "embed_tokens.weight" in own:  # some are trained with an embedding of their own
            self.embed_tokens = nn.Embedding(self.config["vocab_size"], self.config["hidden_size"])
        return own

    def tapped_modules(self) -> list[nn.Module]:
        return [self.backbone.layers[index] for index in self.options["target_layer_ids"]]

    def write_context(self, tokens: mx.array, hidden: mx.array, cache: list[Any]) -> None:
        context = self.hidden_norm(self.fc(hidden))
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            # The output is dropped, so MLX computes only the keys and values.
            layer.self_attn(context, None, layer_cache)

    def fill_block(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        hidden = self.embed_tokens(tokens) if "embed_tokens" in self else self.embed(tokens)
        for index, (layer, layer_cache) in enumerate(zip(self.layers, cache, strict=True)):
            mask = layer_cache.make_mask(
                tokens.shape[1], return_array=False, window_size=self._window(index)
            )
            hidden = layer(hidden, mask, layer_cache)
        return self.model_logits(self.norm(hidden))

    def _window(self, index: int) -> int | None:
        """Return how many tokens a layer attends to, or None for all."""
        layer_types = self.config.get("layer_types")
        is_sliding = layer_types and layer_types[index] == "sliding_attention"
        own_window = self.config["sliding_window"] if is_sliding else None
        window: int | None = self.options.get("draft_window_size") or own_window
        return window
