"""Tiny embedding models and rerankers with random weights, saved as transformers saves them.

The weights come from NumPy, so `pooling_reference.py` can write the same folders beside PyTorch.
"""

import json
import zlib

import numpy as np

WIDTH = 64
YES = 263
NO = 264
_BASE = {
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "vocab_size": 288,
    "max_position_embeddings": 1024,
    "pad_token_id": 1,
}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32, "rms_norm_eps": 1e-6}
CONFIGS = {
    "bert": {"model_type": "bert", "type_vocab_size": 2},
    "xlm-r": {"model_type": "xlm-roberta", "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "modernbert": {
        "model_type": "modernbert",
        "local_attention": 16,
        "global_attn_every_n_layers": 2,
        "classifier_pooling": "mean",
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "gemma": {
        "model_type": "gemma3_text",
        **_DECODER,
        "use_bidirectional_attention": True,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 32,
    },
    "qwen3": {"model_type": "qwen3", **_DECODER, "rope_theta": 1e4, "tie_word_embeddings": False},
}
EMBEDDERS = list(CONFIGS)
RERANKERS = ["bert", "xlm-r", "modernbert", "qwen3"]

_ARCHITECTURES = {
    "bert": "Bert",
    "xlm-r": "XLMRoberta",
    "modernbert": "ModernBert",
    "gemma": "Gemma3Text",
    "qwen3": "Qwen3",
}
_POOLINGS = {
    "bert": {"pooling_mode_mean_tokens": True},
    "xlm-r": {"pooling_mode_cls_token": True},
    "modernbert": {
        "pooling_mode": ["max", "mean", "mean_sqrt_len_tokens", "weightedmean"],
        "include_prompt": False,
    },
    "gemma": {"pooling_mode": "mean"},
    "qwen3": {"pooling_mode_lasttoken": True},
}
_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
PAIR_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% endfor %}{# takes a query and a document #}<|im_end|>"
)

# Short, empty, wide, past a window, and past one block of queries.
TEXTS = ["Hello", "", "Grüße, 世界", "a window is sixteen tokens wide " * 2, "0123456789 " * 55]
QUERY = "Which of these is a greeting?"


def write_embedder(folder, family="bert", dimensions=48, **changes):
    """Write an embedding model with its family's pooling. Gemma's ends in `dimensions`."""
    config = _config(family, "Model", changes)
    _write(folder, family, config, _backbone_shapes(family, config))
    kinds = ["Transformer", "Pooling", *(["Dense"] * 2 if family == "gemma" else [])]
    write_modules(folder, kinds + ([] if family == "modernbert" else ["Normalize"]))
    pooling = {"word_embedding_dimension": WIDTH, **_POOLINGS[family]}
    write_json(folder / "1_Pooling/config.json", pooling)
    prompts = {"query": "query: ", "document": "passage: "}
    default = "document" if family == "modernbert" else None
    options = {"prompts": prompts, "default_prompt_name": default}
    write_json(folder / "config_sentence_transformers.json", options)
    if family == "gemma":
        _write_dense(folder / "2_Dense", WIDTH, 128, True, "activation.Tanh")
        _write_dense(folder / "3_Dense", 128, dimensions, False, "linear.Identity")
    return folder


def write_reranker(folder, family="bert", **changes):
    """Write a cross-encoder, or for "qwen3" a causal model that scores "yes" against "no"."""
    architecture = "ForCausalLM" if family == "qwen3" else "ForSequenceClassification"
    config = _config(family, architecture, {"id2label": {"0": "LABEL_0"}, **changes})
    prefix = {"bert": "bert.", "xlm-r": "roberta."}.get(family, "model.")
    shapes = {prefix + key: shape for key, shape in _backbone_shapes(family, config).items()}
    if family == "bert":
        shapes |= _linear("bert.pooler.dense", WIDTH, WIDTH) | _linear("classifier", WIDTH, 1)
    elif family == "xlm-r":
        shapes |= _linear("classifier.dense", WIDTH, WIDTH)
        shapes |= _linear("classifier.out_proj", WIDTH, 1)
    elif family == "modernbert":
        shapes |= {"head.dense.weight": (WIDTH, WIDTH), "head.norm.weight": (WIDTH,)}
        shapes |= _linear("classifier", WIDTH, 1)
    else:
        shapes["lm_head.weight"] = (config["vocab_size"], WIDTH)
    _write(folder, family, config, shapes)
    return folder


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def write_modules(folder, kinds):
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)


def _config(family, architecture, changes):
    return {
        **_BASE,
        **CONFIGS[family],
        "architectures": [_ARCHITECTURES[family] + architecture],
        **changes,
    }


def _write(folder, family, config, shapes):
    write_json(folder / "config.json", config)
    _write_weights(folder, shapes)
    _write_tokenizer(folder, family)


def _write_dense(folder, in_features, out_features, bias, activation):
    config = {"in_features": in_features, "out_features": out_features, "bias": bias}
    config["activation_function"] = f"torch.nn.modules.{activation}"
    write_json(folder / "config.json", config)
    _write_weights(folder, _linear("linear", in_features, out_features, bias))


def _write_weights(folder, shapes):
    """Write weights that depend only on their names, and are large enough to show any fault."""
    from safetensors.numpy import save_file

    tensors = {}
    for key, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        is_norm = len(shape) == 1 and key.endswith(".weight")
        scale = 1.5 * shape[-1] ** -0.5 if len(shape) == 2 else 0.1
        tensors[key] = (is_norm + scale * noise).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _linear(name, in_features, out_features, bias=True):
    shapes = {f"{name}.weight": (out_features, in_features)}
    return shapes | ({f"{name}.bias": (out_features,)} if bias else {})


def _backbone_shapes(family, config):
    """Return the shape of each tensor of transformers' bare model, by its name."""
    if family in ("bert", "xlm-r"):
        return _bert_shapes(config)
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    if family == "modernbert":
        shapes = {"embeddings.tok_embeddings": (config["vocab_size"], width)}
        shapes |= {"embeddings.norm": (width,), "final_norm": (width,)}
        layer = {"attn.Wqkv": (3 * width, width), "attn.Wo": (width, width)}
        layer |= {"mlp.Wi": (2 * inner, width), "mlp.Wo": (width, inner)}
        norms = ["attn_norm", "mlp_norm"]
    else:
        head_size = config["head_dim"]
        shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
        layer = {f"self_attn.{name}_proj": (width, width) for name in "qo"}
        layer |= {f"self_attn.{name}_proj": (head_size, width) for name in "kv"}
        layer |= {f"self_attn.{name}_norm": (head_size,) for name in "qk"}
        layer |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
        layer["mlp.down_proj"] = (width, inner)
        norms = ["input_layernorm", "post_attention_layernorm"]
        if family == "gemma":
            norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    layer |= dict.fromkeys(norms, (width,))
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes.pop("layers.0.attn_norm", None)
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _bert_shapes(config):
    width = config["hidden_size"]
    inner = config["intermediate_size"]

    def norm(name):
        return {f"{name}.LayerNorm.{part}": (width,) for part in ("weight", "bias")}

    shapes = {
        "embeddings.word_embeddings.weight": (config["vocab_size"], width),
        "embeddings.position_embeddings.weight": (config["max_position_embeddings"], width),
        "embeddings.token_type_embeddings.weight": (config["type_vocab_size"], width),
        **norm("embeddings"),
    }
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes |= _linear(f"{layer}.attention.{name}", width, width)
        shapes |= _linear(f"{layer}.intermediate.dense", width, inner)
        shapes |= _linear(f"{layer}.output.dense", inner, width)
        shapes |= norm(f"{layer}.attention.output") | norm(f"{layer}.output")
    return shapes


def _write_tokenizer(folder, family):
    """Write a tokenizer with a token for each byte, and the family's frame."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*_SPECIAL_TOKENS, *alphabet, "yes", "no"]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    single = "$A </s>" if family == "qwen3" else "<s> $A </s>"
    pair = f"{single} </s> $B </s>" if family == "xlm-r" else f"{single} $B:1 </s>:1"
    tokenizer.post_processor = processors.TemplateProcessing(
        single, pair, [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.enable_truncation(128)  # as in all-MiniLM-L6-v2, and never to be followed
    tokenizer.enable_padding(pad_id=1, pad_token="<pad>", length=128)
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    options |= {"eos_token": "</s>", "model_max_length": 800}
    if family == "bert":
        options["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    write_json(folder / "tokenizer_config.json", options)
