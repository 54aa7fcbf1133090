"""Tiny models with real architectures and random weights. The configurations are synthetic."""

import json
from itertools import pairwise

BASE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 320,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
FAMILIES = {
    "dense": {"model_type": "llama"},
    "biased": {"model_type": "qwen2", "num_attention_heads": 2, "num_key_value_heads": 1},
    "moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    "sliding": {
        "model_type": "gemma3_text",
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 32,
    },
    "capped": {"model_type": "gemma2", "query_pre_attn_scalar": 4, "attn_logit_softcapping": 0.5},
    "sinks": {
        "model_type": "gpt_oss",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 24,
    },
    "mla": {"model_type": "deepseek_v3", **_LATENT},
    "sparse-mla": {
        "model_type": "deepseek_v32",
        **_LATENT,
        "index_head_dim": 16,
        "index_n_heads": 16,
        "index_topk": 32,
    },
    "hybrid": {
        "model_type": "qwen3_5",
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
    },
    "mamba": {
        "model_type": "mamba",
        "state_size": 8,
        "conv_kernel": 4,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 8,
    },
    "mamba2": {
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
    "n-gram": {
        "model_type": "longcat_flash_ngram",
        **_LATENT,
        "num_layers": 2,
        "ffn_hidden_size": 64,
        "expert_ffn_hidden_size": 32,
        "moe_topk": 2,
        "zero_expert_num": 1,
        "routed_scaling_factor": 1.0,
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "ngram_vocab_size_ratio": 2,
        "emb_split_num": 1,
    },
    "chunked": {
        "model_type": "llama4",
        "text_config": {
            **BASE,
            "model_type": "llama4_text",
            "num_hidden_layers": 4,
            "attention_bias": False,
            "attention_chunk_size": 32,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 128,
            "num_experts_per_tok": 1,
            "num_local_experts": 2,
            "rope_scaling": None,
            "use_qk_norm": True,
        },
    },
}
# A Mamba-1 layer, which has no kernel, and then attention.
JAMBA = {
    "model_type": "jamba",
    "num_attention_heads": 2,
    "attn_layer_offset": 1,
    "attn_layer_period": 2,
    "expert_layer_offset": 0,
    "expert_layer_period": 2,
    "mamba_d_conv": 4,
    "mamba_d_state": 8,
    "mamba_expand": 2,
    "num_experts": 1,
    "num_experts_per_tok": 1,
}

TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}"
    "{% for tool_call in message.tool_calls or [] %}"
    '<tool_call>{"name": "{{ tool_call.function.name }}", "arguments": '
    "{{ tool_call.function.arguments | tojson }}}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ lead or '' }}{% endif %}"
)
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END = 257


def write_config(folder, family="dense", **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = {**BASE, **FAMILIES[family], "eos_token_id": END, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    return config


def build_model(config, dtype="float32", bits=None, seed=0):
    """Return a family's model with seeded random weights, and its configuration."""
    import mlx.core as mx
    from mlx_lm.utils import _get_classes, quantize_model

    from launcher.engine.model.weights import cast

    mx.random.seed(seed)
    model_class, arguments = _get_classes(config)
    model = model_class(arguments.from_dict(json.loads(json.dumps(config))))
    for path, module in model.named_modules():
        if path.endswith("mlp.gate") and not module.weight.any():  # an all-zero router ties
            module.weight = mx.random.normal(module.weight.shape)
    cast(model, dtype)
    model.eval()
    return quantize_model(model, config, 32, bits) if bits else (model, config)


def write_model(folder, family="dense", dtype="float32", bits=None, seed=0, **changes):
    import mlx.core as mx
    from mlx.utils import tree_flatten

    model, config = build_model(write_config(folder, family, **changes), dtype, bits, seed)
    (folder / "config.json").write_text(json.dumps(config))
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    write_tokenizer(folder, config["vocab_size"])
    return folder


def write_joined_experts(folder):
    """Write a Qwen3.5 with each expert's gate and up projection in one tensor, as Qwen does."""
    import mlx.core as mx

    sizes = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 64}
    experts = {"model_type": "qwen3_5_moe", "num_experts": 32, "num_experts_per_tok": 2}
    write_model(folder, "hybrid", **experts, **sizes)
    weights = mx.load(str(folder / "model.safetensors"))
    for key in [key for key in weights if key.endswith("switch_mlp.gate_proj.weight")]:
        mlp = key.removesuffix(".switch_mlp.gate_proj.weight")
        gate, up, down = (
            weights.pop(f"{mlp}.switch_mlp.{name}_proj.weight") for name in ("gate", "up", "down")
        )
        weights[f"{mlp}.experts.gate_up_proj"] = mx.concatenate([gate, up], axis=-2)
        weights[f"{mlp}.experts.down_proj"] = down
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


def write_tokenizer(folder, vocab_size):
    """Write a tokenizer with one token for each byte, then the markers, then filler words."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = [*alphabet, "<|turn|>", "<|end|>", *MARKERS]
    pieces += [f"Ġt{number}" for number in range(len(pieces), vocab_size)]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, [])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|turn|>", "<|end|>"])
    core.add_tokens(MARKERS)
    wrapper = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
    wrapper.chat_template = TEMPLATE
    wrapper.save_pretrained(folder)


def write_parrot(folder, pieces):
    """Write a model that completes every chat with these pieces: each predicts the next."""
    import mlx.core as mx
    from transformers import AutoTokenizer

    write_model(folder)
    write_tokenizer(folder, 262)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(pieces)
    tokenizer.save_pretrained(folder)
    chain = [*tokenizer.encode("\n"), *tokenizer.convert_tokens_to_ids(pieces), END]
    weights = mx.load(str(folder / "model.safetensors"))
    weights = {key: mx.ones_like(array) * ("norm" in key) for key, array in weights.items()}
    for step, (token, following) in enumerate(pairwise(chain)):
        weights["model.embed_tokens.weight"][token, step] = 1
        weights["lm_head.weight"][following, step] = 1
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder
