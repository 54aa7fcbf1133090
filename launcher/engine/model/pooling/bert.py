"""BERT, and RoBERTa and XLM-R, which differ from it only in their positions."""

import re
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.pooling.backbone import (
    ACTIVATIONS,
    Encoder,
    bidirectional_attention,
    join_heads,
    split_heads,
)

_RENAMES = (  # from transformers' names to ours, applied in order
    (r"^(bert|roberta)\.", ""),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^embeddings\.LayerNorm\.", "backbone.norm."),
    (r"^embeddings\.", "backbone."),
    (r"^encoder\.layer\.", "backbone.layers."),
    (r"\.attention\.self\.", "."),
    (r"\.attention\.output\.dense\.", ".attention_output."),
    (r"\.attention\.output\.LayerNorm\.", ".attention_norm."),
    (r"\.intermediate\.dense\.", ".up."),
    (r"\.output\.dense\.", ".down."),
    (r"\.output\.LayerNorm\.", ".mlp_norm."),
    (r"^(pooler|classifier)\.dense\.", "head.dense."),
    (r"^classifier\.(out_proj\.)?", "head.score."),
)


class BertLayer(nn.Module):
    """Self-attention and an MLP, each followed by a residual sum and a norm."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        eps = config.get("layer_norm_eps", 1e-12)
        self.num_heads = config["num_attention_heads"]
        self.scale = (width // self.num_heads) ** -0.5
        self.activation = ACTIVATIONS[config.get("hidden_act", "gelu")]
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.attention_output = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, eps)
        self.up = nn.Linear(width, config["intermediate_size"])
        self.down = nn.Linear(config["intermediate_size"], width)
        self.mlp_norm = nn.LayerNorm(width, eps)

    def __call__(self, x: mx.array, is_token: mx.array | None) -> mx.array:
        queries = split_heads(self.query(x), self.num_heads)
        keys = split_heads(self.key(x), self.num_heads)
        values = split_heads(self.value(x), self.num_heads)
        attended = bidirectional_attention(queries, keys, values, self.scale, is_token)
        x = self.attention_norm(x + self.attention_output(join_heads(attended)))
        return self.mlp_norm(x + self.down(self.activation(self.up(x))))


class BertClassifier(nn.Module):
    """Scores a pair by its first token's state."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, width)
        self.score = nn.Linear(width, 1)

    def __call__(self, pooled: mx.array) -> mx.array:
        return self.score(mx.tanh(self.dense(pooled)))


class Bert(Encoder):
    """An encoder with learned positions, and an embedding that tells a pair's two texts apart."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        if config.get("position_embedding_type") not in (None, "absolute"):
            raise ValueError(f"{config['position_embedding_type']} positions are not supported")
        width = config["hidden_size"]
        self.word_embeddings = nn.Embedding(config["vocab_size"], width)
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], width)
        self.token_type_embeddings = nn.Embedding(config.get("type_vocab_size", 2), width)
        self.norm = nn.LayerNorm(width, config.get("layer_norm_eps", 1e-12))
        self.layers = [BertLayer(config) for _ in range(config["num_hidden_layers"])]

    def __call__(
        self,
        tokens: mx.array,
        is_token: mx.array | None = None,
        is_document: mx.array | None = None,
        cache: object = None,
    ) -> mx.array:
        has_types = is_document is not None and len(self.token_type_embeddings.weight) > 1
        token_types = mx.where(is_document, 1, 0) if has_types else mx.zeros((1, 1), mx.int32)
        x = self.word_embeddings(tokens) + self.token_type_embeddings(token_types)
        x = self.norm(x + self.position_embeddings(self.positions(tokens)))
        for layer in self.layers:
            x = layer(x, is_token)
        return x

    def positions(self, tokens: mx.array) -> mx.array:
        return mx.arange(tokens.shape[1])[None]

    @staticmethod
    def rename(key: str) -> str:
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        return key

    @staticmethod
    def make_classifier(config: dict[str, Any]) -> tuple[str, nn.Module]:
        return "cls", BertClassifier(config["hidden_size"])


class Roberta(Bert):
    """A BERT whose positions start after the padding token's id, and skip that token."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.pad_token_id = self.first_position(config) - 1

    def positions(self, tokens: mx.array) -> mx.array:
        is_counted = (tokens != self.pad_token_id).astype(mx.int32)
        return mx.cumsum(is_counted, axis=1) * is_counted + self.pad_token_id

    @staticmethod
    def first_position(config: dict[str, Any]) -> int:
        return int(config.get("pad_token_id", 1)) + 1
