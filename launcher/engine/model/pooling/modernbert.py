"""ModernBERT: rotary positions, gated MLPs, and a window in most layers."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.pooling.backbone import (
    ACTIVATIONS,
    FULL,
    SLIDING,
    Encoder,
    bidirectional_attention,
    join_heads,
    rope_theta,
    split_heads,
)

_PREFIXES = {  # from transformers' names to ours
    "embeddings.": "backbone.",
    "classifier.": "head.score.",
    "head.": "head.",
}


def _norm(config: dict[str, Any]) -> nn.Module:
    eps = config.get("norm_eps", 1e-5)
    return nn.LayerNorm(config["hidden_size"], eps, bias=config.get("norm_bias", False))


class ModernBertAttention(nn.Module):
    """Self-attention over the whole text, or over a window around each token."""

    def __init__(self, config: dict[str, Any], layer_type: str) -> None:
        super().__init__()
        width = config["hidden_size"]
        bias = config.get("attention_bias", False)
        self.num_heads = config["num_attention_heads"]
        head_size = width // self.num_heads
        self.scale = head_size**-0.5
        self.window = None
        theta = rope_theta(config, FULL, "global_rope_theta", 160_000)
        if layer_type == SLIDING:
            self.window = config.get("local_attention", 128) // 2
            # A base that is stated as null means the same as in the other layers.
            default = theta if "local_rope_theta" in config else 10_000
            theta = rope_theta(config, SLIDING, "local_rope_theta", default)
        self.rope = nn.RoPE(head_size, base=theta)
        self.Wqkv = nn.Linear(width, 3 * width, bias)
        self.Wo = nn.Linear(width, width, bias)

    def __call__(self, x: mx.array, is_token: mx.array | None) -> mx.array:
        queries, keys, values = mx.split(split_heads(self.Wqkv(x), 3 * self.num_heads), 3, axis=1)
        attended = bidirectional_attention(
            self.rope(queries), self.rope(keys), values, self.scale, is_token, self.window
        )
        return self.Wo(join_heads(attended))


class ModernBertMLP(nn.Module):
    """A gated MLP whose gate and up projection are one matrix."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        bias = config.get("mlp_bias", False)
        self.activation = ACTIVATIONS[config.get("hidden_activation", "gelu")]
        self.Wi = nn.Linear(config["hidden_size"], 2 * config["intermediate_size"], bias)
        self.Wo = nn.Linear(config["intermediate_size"], config["hidden_size"], bias)

    def __call__(self, x: mx.array) -> mx.array:
        gate, up = mx.split(self.Wi(x), 2, axis=-1)
        return self.Wo(self.activation(gate) * up)


class ModernBertLayer(nn.Module):
    """Self-attention and an MLP, each after a norm. The embedding's norm serves the first layer."""

    def __init__(self, config: dict[str, Any], layer_type: str, is_first: bool) -> None:
        super().__init__()
        self.attn_norm = nn.Identity() if is_first else _norm(config)
        self.attn = ModernBertAttention(config, layer_type)
        self.mlp_norm = _norm(config)
        self.mlp = ModernBertMLP(config)

    def __call__(self, x: mx.array, is_token: mx.array | None) -> mx.array:
        x = x + self.attn(self.attn_norm(x), is_token)
        return x + self.mlp(self.mlp_norm(x))


class ModernBertClassifier(nn.Module):
    """Scores a pair by its pooled state."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.activation = ACTIVATIONS[config.get("classifier_activation", "gelu")]
        self.dense = nn.Linear(width, width, config.get("classifier_bias", False))
        self.norm = _norm(config)
        self.score = nn.Linear(width, 1)

    def __call__(self, pooled: mx.array) -> mx.array:
        return self.score(self.norm(self.activation(self.dense(pooled))))


class ModernBert(Encoder):
    """The encoder of ModernBERT."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        period = config.get("global_attn_every_n_layers", 3)
        layer_types = config.get("layer_types") or [
            SLIDING if index % period else FULL for index in range(config["num_hidden_layers"])
        ]
        self.tok_embeddings = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.norm = _norm(config)
        self.layers = [
            ModernBertLayer(config, layer_type, is_first=index == 0)
            for index, layer_type in enumerate(layer_types)
        ]
        self.final_norm = _norm(config)

    def __call__(
        self,
        tokens: mx.array,
        is_token: mx.array | None = None,
        is_document: mx.array | None = None,
        cache: object = None,
    ) -> mx.array:
        x = self.norm(self.tok_embeddings(tokens))
        for layer in self.layers:
            x = layer(x, is_token)
        return self.final_norm(x)

    @staticmethod
    def rename(key: str) -> str:
        key = key.removeprefix("model.")
        for prefix, replacement in _PREFIXES.items():
            if key.startswith(prefix):
                return replacement + key.removeprefix(prefix)
        return f"backbone.{key}"

    @staticmethod
    def make_classifier(config: dict[str, Any]) -> tuple[str, nn.Module]:
        return config.get("classifier_pooling", "cls"), ModernBertClassifier(config)
