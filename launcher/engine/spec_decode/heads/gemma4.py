"""Gemma 4's assistants: a few narrow layers that keep no KV, and attend to the model's."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.cache_adapters import AttentionView, KVHandle
from launcher.engine.model.mlx_lm_compat import build_model
from launcher.engine.spec_decode.heads.base import Config, DraftHead, Tensors, text_config

_LAYER_TYPES = ("sliding_attention", "full_attention")
# The assistant's queries meet the model's keys, so both must lay out their heads alike.
_KV_SHAPE = ("head_dim", "global_head_dim", "num_key_value_heads", "sliding_window")


class _TokenClusters(nn.Module):
    """Limits the choice to the tokens of the best clusters, as the smallest assistants expect."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        section = text_config(config)
        self.centroids = nn.Linear(section["hidden_size"], config["num_centroids"], bias=False)
        self.cluster_of_token = mx.zeros(section["vocab_size"], mx.int32)
        self.num_chosen = config["centroid_intermediate_top_k"]

    def __call__(self, hidden: mx.array, logits: mx.array) -> mx.array:
        scores = self.centroids(hidden)
        cut = scores.shape[-1] - self.num_chosen
        lowest_chosen = mx.sort(scores, axis=-1)[..., cut : cut + 1]
        is_chosen = mx.take(scores, self.cluster_of_token, axis=-1) >= lowest_chosen
        return mx.where(is_chosen, logits, -mx.inf)


class Gemma4Assistant(DraftHead):
    """Each layer reads the KV of the model's last layer of the same type that has any."""

    model_types = ("gemma4", "gemma4_text", "gemma4_unified")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        section = text_config(config)
        width = section["hidden_size"]
        model_width = config["backbone_hidden_size"]
        decoder = build_model(_decoder_config(section)).model
        self.layers = decoder.layers[len(_LAYER_TYPES) :]
        self.embed_tokens = decoder.embed_tokens  # used only as the output matrix
        self.norm = decoder.norm
        self.pre_projection = nn.Linear(2 * model_width, width, bias=False)
        self.post_projection = nn.Linear(width, model_width, bias=False)
        if not config.get("tie_word_embeddings", True):
            self.lm_head = nn.Linear(width, section["vocab_size"], bias=False)
        if config.get("use_ordered_embeddings"):
            self.masked_embedding = _TokenClusters(config)

    @staticmethod
    def is_folder(config: Config) -> bool:
        return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")

    def expected_of_model(self) -> Mapping[str, Any]:
        section = text_config(self.config)
        return {
            "hidden_size": self.config["backbone_hidden_size"],
            **{key: section[key] for key in ("vocab_size", *_KV_SHAPE) if key in section},
        }

    def sanitize(self, tensors: Tensors) -> Tensors:
        own = {name.removeprefix("model."): array for name, array in tensors.items()}
        if "lm_head" not in self:
            own.pop("lm_head.weight", None)
        # The checkpoint lists the tokens cluster by cluster.
        if (ordering := own.pop("masked_embedding.token_ordering", None)) is not None:
            cluster_size = len(ordering) // self.config["num_centroids"]
            places = mx.argsort(ordering.astype(mx.int32)).astype(mx.int32)
            own["masked_embedding.cluster_of_token"] = places // cluster_size
        return own

    def make_cache(self) -> list[Any]:
        return []

    def borrowed_caches(self) -> Sequence[int]:
        """Return the cache that each layer reads. The model's layers with KV come first."""
        last_of_type = {
            layer.layer_type: index
            for index, layer in enumerate(self.backbone.layers)
            if layer.self_attn.has_kv
        }
        return [last_of_type[layer.layer_type] for layer in self.layers]

    def predict(
        self, tokens: mx.array, hidden: mx.array, cache: Sequence[AttentionView]
    ) -> tuple[mx.array, mx.array]:
        hidden = self.pre_projection(mx.concatenate([self.embed(tokens), hidden], axis=-1))
        for layer, view in zip(self.layers, cache, strict=True):
            # Nothing is written, so any array may stand for the write that attention waits for.
            handle = KVHandle(partial(view.attend, hidden))
            hidden = layer(hidden, shared_kv=(handle, handle), offset=view.offset)[0]
        hidden = self.norm(hidden)
        logits = self.lm_head(hidden) if "lm_head" in self else self.embed_tokens.as_linear(hidden)
        if "masked_embedding" in self:
            logits = self.masked_embedding(hidden, logits)
        return logits, self.post_projection(hidden)

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        return super().__call__(tokens, [_EmptyView()] * len(self.layers))


class _EmptyView:
    """Stands in for the model's caches in a dry run."""

    offset = 0

    def attend(self, written: mx.array, queries: mx.array, *options: Any) -> mx.array:
        return mx.zeros_like(queries)


def _decoder_config(section: Config) -> Config:
    """Describe an mlx-lm model whose last layers are the assistant's.

    mlx-lm builds layers without KV only after a layer of each type that has some.
    """
    layer_types = section["layer_types"]
    return copy.deepcopy(section) | {
        "model_type": "gemma4_text",
        "layer_types": [*_LAYER_TYPES, *layer_types],
        "num_hidden_layers": len(_LAYER_TYPES) + len(layer_types),
        "num_kv_shared_layers": len(layer_types),
        "use_double_wide_mlp": False,
    }
