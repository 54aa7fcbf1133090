"""EmbeddingGemma: Gemma 3's text model, with attention that goes both ways."""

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


class GemmaNorm(nn.Module):
    """An RMS norm whose weight is stored as its difference from 1."""

    def __init__(self, width: int, config: dict[str, Any]) -> None:
        super().__init__()
        self.weight = mx.zeros(width)
        self.eps = config.get("rms_norm_eps", 1e-6)

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, 1 + self.weight, self.eps)


class GemmaAttention(nn.Module):
    """Grouped-query attention over the whole text, or over a window around each token."""

    def __init__(self, config: dict[str, Any], layer_type: str) -> None:
        super().__init__()
        width = config["hidden_size"]
        head_size = config["head_dim"]
        bias = config.get("attention_bias", False)
        self.num_heads = config["num_attention_heads"]
        self.num_kv_heads = config["num_key_value_heads"]
        self.scale = config.get("query_pre_attn_scalar", 256) ** -0.5
        self.window = None
        theta = rope_theta(config, FULL, "rope_theta", 1_000_000)
        if layer_type == SLIDING:
            self.window = config["sliding_window"] // 2  # on each side
            theta = rope_theta(config, SLIDING, "rope_local_base_freq", 10_000)
        self.rope = nn.RoPE(head_size, base=theta)
        self.q_proj = nn.Linear(width, self.num_heads * head_size, bias)
        self.k_proj = nn.Linear(width, self.num_kv_heads * head_size, bias)
        self.v_proj = nn.Linear(width, self.num_kv_heads * head_size, bias)
        self.o_proj = nn.Linear(self.num_heads * head_size, width, bias)
        self.q_norm = GemmaNorm(head_size, config)
        self.k_norm = GemmaNorm(head_size, config)

    def __call__(self, x: mx.array, is_token: mx.array | None) -> mx.array:
        queries = self.rope(self.q_norm(split_heads(self.q_proj(x), self.num_heads)))
        keys = self.rope(self.k_norm(split_heads(self.k_proj(x), self.num_kv_heads)))
        values = split_heads(self.v_proj(x), self.num_kv_heads)
        attended = bidirectional_attention(queries, keys, values, self.scale, is_token, self.window)
        return self.o_proj(join_heads(attended))


class GemmaMLP(nn.Module):
    """A gated MLP."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.activation = ACTIVATIONS[config.get("hidden_activation", "gelu_pytorch_tanh")]
        self.gate_proj = nn.Linear(width, config["intermediate_size"], bias=False)
        self.up_proj = nn.Linear(width, config["intermediate_size"], bias=False)
        self.down_proj = nn.Linear(config["intermediate_size"], width, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class GemmaLayer(nn.Module):
    """Self-attention and an MLP, each between two norms."""

    def __init__(self, config: dict[str, Any], layer_type: str) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.input_layernorm = GemmaNorm(width, config)
        self.self_attn = GemmaAttention(config, layer_type)
        self.post_attention_layernorm = GemmaNorm(width, config)
        self.pre_feedforward_layernorm = GemmaNorm(width, config)
        self.mlp = GemmaMLP(config)
        self.post_feedforward_layernorm = GemmaNorm(width, config)

    def __call__(self, x: mx.array, is_token: mx.array | None) -> mx.array:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), is_token))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class EmbeddingGemma(Encoder):
    """The encoder of EmbeddingGemma. mlx-lm's Gemma 3 masks every later token."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        period = config.get("sliding_window_pattern", 6)
        layer_types = config.get("layer_types") or [
            SLIDING if (index + 1) % period else FULL
            for index in range(config["num_hidden_layers"])
        ]
        self.embedding_scale = config["hidden_size"] ** 0.5
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = [GemmaLayer(config, layer_type) for layer_type in layer_types]
        self.norm = GemmaNorm(config["hidden_size"], config)

    def __call__(
        self,
        tokens: mx.array,
        is_token: mx.array | None = None,
        is_document: mx.array | None = None,
        cache: object = None,
    ) -> mx.array:
        x = self.embed_tokens(tokens) * self.embedding_scale
        for layer in self.layers:
            x = layer(x, is_token)
        return self.norm(x)

    @staticmethod
    def rename(key: str) -> str:
        return f"backbone.{key.removeprefix('model.')}"
