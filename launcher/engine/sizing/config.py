"""Read values from config.json, where each publisher has its own names for them."""

from typing import Any

from launcher.memory.model_spec import KVCacheSpec, ModelSpec

UNSTATED_CONTEXT = 131072  # for a model that states no limit, as recurrent ones do
_CONTEXT_KEYS = (  # in order of precedence
    "max_position_embeddings",
    "n_positions",  # GPT-2, GPTBigCode, Phixtral
    "max_seq_len",  # DBRX, MPT
    "seq_length",  # ChatGLM, Qwen
    "max_sequence_length",  # OLMo
    "max_context_length",  # OpenELM
    "max_seq_length",
    "context_length",  # RWKV
    "n_ctx",
    "seq_len",
    "model_max_length",  # Kimi Linear, Baichuan
)


def lookup(config: dict[str, Any], *names: str) -> Any:
    """Return the value of the first key that is set, in the text model's section or at the top."""
    sections = (config.get("text_config") or config.get("llm_config") or {}, config)
    values = (section.get(name) for name in names for section in sections)
    return next((value for value in values if value is not None), None)


def context_limit(config: dict[str, Any]) -> int:
    """Return the model's longest context in tokens, including any extension by YaRN."""
    limit = int(lookup(config, *_CONTEXT_KEYS) or UNSTATED_CONTEXT)
    rope = lookup(config, "rope_scaling", "rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":
        stretched = rope.get("factor", 1) * rope.get("original_max_position_embeddings", limit)
        return max(limit, int(stretched))
    return limit


def attention_heads(config: dict[str, Any]) -> int:
    """Return the number of query heads, or the largest number if layers differ."""
    heads = lookup(config, "num_attention_heads", "n_head", "n_heads", "num_query_heads") or 1
    return int(max(heads) if isinstance(heads, list) else heads)


def rough_model_spec(
    name: str, config: dict[str, Any], dtype: str, reason: str, bits: int | None
) -> ModelSpec:
    """Estimate a model that mlx-lm cannot build, as if it were a textbook transformer."""

    def number(*names: str) -> int:
        value = lookup(config, *names) or 0
        return int(max(value) if isinstance(value, list) else value)

    num_layers = number("num_hidden_layers", "n_layer")
    width = number("hidden_size", "n_embd")
    heads = attention_heads(config)
    vocab_size = number("vocab_size")
    intermediate_size = number("intermediate_size")
    head_size = number("head_dim") or width // heads
    kv_width = (number("num_key_value_heads") or heads) * head_size
    num_experts = number("num_experts", "n_routed_experts", "num_local_experts")
    mlp_width = (
        num_experts * (number("moe_intermediate_size") or intermediate_size)
        or intermediate_size
        or 4 * width
    )
    embeddings = vocab_size * width * (1 if lookup(config, "tie_word_embeddings") else 2)
    num_parameters = embeddings + num_layers * width * (
        2 * heads * head_size + 2 * kv_width + 3 * mlp_width
    )
    item_bytes = 4 if dtype == "float32" else 2
    bits = bits or (config.get("quantization") or {}).get("bits")
    # Scales and biases add about half a bit to each quantized weight.
    parameter_bytes = (bits + 0.5) / 8 if bits else item_bytes
    return ModelSpec(
        name=name,
        model_type=str(config.get("model_type")),
        dtype=dtype,
        weights_bytes=int(num_parameters * parameter_bytes),
        weights_basis="rough estimate from config.json",
        caches=(KVCacheSpec("full", num_layers, 2 * kv_width * item_bytes),),
        context_limit=context_limit(config),
        vocab_size=vocab_size,
        heads=heads,
        head_size=head_size,
        token_bytes=16 * width * item_bytes,
        quantization=f"{bits}-bit" if bits else None,
        unsupported_reason=reason,
    )
