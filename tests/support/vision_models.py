"""Tiny random vision models, pictures for them, and mlx-vlm's answers on both."""

import copy
import json
from array import array
from functools import cache
from importlib import import_module

import numpy as np

from launcher.engine.protocol.images import ImageItem, Pixels
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.memory.image_layouts import Size
from tests.support.models import END, write_tokenizer

VOCAB_SIZE = 320
IMAGE_TOKEN = 262  # the first token after those of `write_tokenizer`

_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_QWEN_TOWER = {**_TOWER, "depth": 3, "num_heads": 2, "out_hidden_size": 64}
del _QWEN_TOWER["num_hidden_layers"]  # transformers would take it for the depth
_QWEN = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": 263, "video_token_id": 265}
_QWEN_PIXELS = {"size": {"shortest_edge": 256, "longest_edge": 2**24}}
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_PART = "<|vision_start|><|image_pad|><|vision_end|>"
_GEMMA_TEXT = {**_TEXT, "sliding_window": 24, "tie_word_embeddings": True}

# For each family: config.json, the image processor's file, its tokens, and its template's picture.
FAMILIES = {
    "qwen3_5": (
        {
            **_QWEN,
            "text_config": {
                **_TEXT,
                "model_type": "qwen3_5_text",
                "full_attention_interval": 2,
                "linear_num_value_heads": 2,
                "linear_num_key_heads": 2,
                "linear_key_head_dim": 32,
                "linear_value_head_dim": 32,
                "linear_conv_kernel_dim": 4,
                "rope_parameters": {
                    "rope_type": "default",
                    "mrope_section": [3, 3, 2],
                    "mrope_interleaved": True,
                    "rope_theta": 100,
                    "partial_rotary_factor": 0.5,
                },
            },
            "vision_config": {
                **_QWEN_TOWER,
                "model_type": "qwen3_5",
                "num_position_embeddings": 16,
                "deepstack_visual_indexes": [],
            },
        },
        _QWEN_PIXELS,
        _QWEN_TOKENS,
        _QWEN_PART,
    ),
    "qwen3_vl": (
        {
            **_QWEN,
            "text_config": {
                **_TEXT,
                "model_type": "qwen3_vl_text",
                "num_hidden_layers": 3,
                "rope_theta": 100,
                "rope_scaling": {
                    "rope_type": "default",
                    "mrope_section": [6, 5, 5],
                    "mrope_interleaved": True,
                },
            },
            "vision_config": {
                **_QWEN_TOWER,
                "model_type": "qwen3_vl",
                "num_position_embeddings": 16,
                "deepstack_visual_indexes": [0, 1],
            },
        },
        _QWEN_PIXELS,
        _QWEN_TOKENS,
        _QWEN_PART,
    ),
    "qwen2_5_vl": (
        {
            **_QWEN,
            **_TEXT,
            "rope_theta": 100,
            "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
            "vision_config": {**_QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]},
        },
        {"min_pixels": 256, "max_pixels": 2**24},
        _QWEN_TOKENS,
        _QWEN_PART,
    ),
    "idefics3": (
        {
            "image_token_id": IMAGE_TOKEN,
            "scale_factor": 2,
            "text_config": {**_TEXT, "model_type": "llama", "rope_theta": 100},
            "vision_config": {**_TOWER, "model_type": "idefics3", "image_size": 16},
        },
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        ["<image>", "<fake_token_around_image>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        "<image>",
    ),
    "gemma3": (
        {
            "image_token_index": IMAGE_TOKEN,
            "mm_tokens_per_image": 16,
            "text_config": {
                **_GEMMA_TEXT,
                "model_type": "gemma3_text",
                "sliding_window_pattern": 2,
                "num_hidden_layers": 4,
                "query_pre_attn_scalar": 32,
                "mm_tokens_per_image": 16,
            },
            "vision_config": {
                **_TOWER,
                "model_type": "siglip_vision_model",
                "image_size": 32,
                "vision_use_head": False,
            },
        },
        {},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
    ),
    "gemma4": (
        {
            "image_token_id": IMAGE_TOKEN,
            "audio_config": None,
            "text_config": {
                **_GEMMA_TEXT,
                "model_type": "gemma4_text",
                "num_hidden_layers": 4,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
                "global_head_dim": 32,
                "num_kv_shared_layers": 2,
                "rope_parameters": {
                    "full_attention": {
                        "partial_rotary_factor": 0.25,
                        "rope_theta": 1000.0,
                        "rope_type": "proportional",
                    },
                    "sliding_attention": {"rope_theta": 100.0, "rope_type": "default"},
                },
                "hidden_size_per_layer_input": 16,
                "vocab_size_per_layer_input": VOCAB_SIZE,
                "use_double_wide_mlp": False,
                "final_logit_softcapping": 30.0,
                "use_bidirectional_attention": "vision",
            },
            "vision_config": {
                **_TOWER,
                "model_type": "gemma4_vision",
                "num_key_value_heads": 2,
                "head_dim": 16,
                "pooling_kernel_size": 2,
                "position_embedding_size": 64,
                "default_output_length": 20,
            },
        },
        {"max_soft_tokens": 20},
        ["<|image|>", "<|image>", "<image|>"],
        "<|image|>",
    ),
    "mistral3": (
        {
            "image_token_index": IMAGE_TOKEN,
            "spatial_merge_size": 2,
            "tie_word_embeddings": False,
            "text_config": {**_TEXT, "model_type": "mistral", "rope_theta": 100},
            "vision_config": {
                **_TOWER,
                "model_type": "pixtral",
                "hidden_act": "silu",
                "head_dim": 16,
                "image_size": 48,
            },
        },
        {"size": {"longest_edge": 48}},
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
    ),
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}PICTURE{% endif %}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def write_vision_config(folder, family, text=None, vision=None):
    """Write a family's configuration files, with changes to its text model's and its tower's."""
    config, processor, _, _ = copy.deepcopy(FAMILIES[family.removesuffix("_moe")])
    if family.endswith("_moe"):
        config["text_config"] |= _EXPERTS
        config["vision_config"]["model_type"] = family
    config |= {"model_type": family, "vocab_size": VOCAB_SIZE, "eos_token_id": END}
    config.get("text_config", config).update(text or {})
    config["vision_config"].update(vision or {})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return config


def write_vision_model(folder, family, dtype="float32", bits=None, text=None, vision=None):
    """Write a model as mlx-vlm saves one. Its weights depend only on their names and shapes."""
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten

    config = write_vision_config(folder, family, text, vision)
    model = _build(config)
    weights = tree_flatten(model.parameters())
    model.load_weights([(name, mx.array(_random(name, array.shape))) for name, array in weights])
    if family == "gemma3":  # mlx-vlm saves a copy of the tied embedding
        model.language_model.lm_head.weight = model.language_model.model.embed_tokens.weight
    model.set_dtype(getattr(mx, dtype))
    if bits:
        nn.quantize(model, 32, bits, class_predicate=_is_quantizable)
        config["quantization"] = {"group_size": 32, "bits": bits}
        (folder / "config.json").write_text(json.dumps(config))
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    write_image_tokenizer(folder, family)
    return folder


def _is_quantizable(_path, module):
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0


def _random(name, shape):
    """Return weights large enough that attention, and so positions and masks, move the logits."""
    noise = np.random.default_rng(list(name.encode())).normal(size=shape).astype(np.float32)
    if name.endswith("A_log"):
        return noise - 3
    if len(shape) > 1:
        return noise / np.float32(np.sqrt(np.prod(shape[1:])))
    return 0.1 * noise + ("bias" not in name)


def _build(config):
    from mlx_vlm.utils import update_module_configs

    package = import_module(f"mlx_vlm.models.{config['model_type']}")
    config = {"text_config": {}, **copy.deepcopy(config)}
    model_config = package.ModelConfig.from_dict(config)
    return package.Model(update_module_configs(model_config, package, config, ["text", "vision"]))


def write_image_tokenizer(folder, family):
    from transformers import PreTrainedTokenizerFast

    _, _, image_tokens, picture_text = FAMILIES[family.removesuffix("_moe")]
    write_tokenizer(folder, IMAGE_TOKEN)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(image_tokens, special_tokens=True)
    tokenizer.add_tokens([f" t{number}" for number in range(len(tokenizer), VOCAB_SIZE)])
    tokenizer.chat_template = _TEMPLATE.replace("PICTURE", picture_text)
    tokenizer.save_pretrained(folder)


def picture(layout, seed, size=(40, 24), max_pixels=2**21):
    """Return random pixels, at the size to which `layout` would bring a picture of `size`."""
    size = layout.resized(Size(*size), max_pixels)
    return Pixels.of(size, np.random.default_rng(seed).bytes(3 * size.pixels))


def prompt_of(folder, layout, *parts):
    """Return the tokens and `mm_items` for a row of texts, `Pixels` and lists of tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = array("i")
    items = []
    for part in parts:
        if isinstance(part, Pixels):
            before, after = layout.around_marker
            ids = tokenizer.encode(before + layout.placeholder(part.size) + after).ids
            first = ids.index(IMAGE_TOKEN)
            length = len(ids) - ids[::-1].index(IMAGE_TOKEN) - first
            items.append(ImageItem(len(tokens) + first, length, part))
            tokens.extend(ids)
        else:
            tokens.extend(tokenizer.encode(part).ids if isinstance(part, str) else part)
    return tokens, tuple(items)


def image_request(request_id, folder, layout, *parts, max_tokens=4, **options):
    """Return a greedy request that reports the log-probabilities of its 20 likeliest tokens."""
    tokens, items = prompt_of(folder, layout, *parts)
    options.setdefault("sampling", SamplingParams(logprobs=20))
    return Request(request_id, tokens, max_tokens, mm_items=items, **options)


def rgb_of(pixels):
    return np.frombuffer(pixels.rgb(), np.uint8).reshape(pixels.size.height, pixels.size.width, 3)


@cache
def _reference_model(folder):
    from mlx_vlm.utils import load_model

    model = load_model(folder)
    if model.config.model_type == "gemma4":
        _keep_full_attention_causal(model.language_model.model)
    return model


def _keep_full_attention_causal(text_model):
    """Give mlx-vlm's Gemma 4 transformers' masks, where only sliding layers see ahead."""
    make_masks = text_model._make_masks

    def masks(hidden, cache, token_types=None):
        choices = make_masks(hidden, cache, token_types), make_masks(hidden, cache)
        return [
            choices[layer.layer_type == "full_attention"][index]
            for index, layer in enumerate(text_model.layers)
        ]

    text_model._make_masks = masks


def reference_logprobs(folder, tokens, items):
    """Return mlx-vlm's log-probabilities after each token, from one pass without a cache."""
    import mlx.core as mx

    model = _reference_model(folder)
    family = model.config.model_type
    inputs = processed(folder, family, [rgb_of(item.pixels) for item in items]) if items else {}
    inputs = {name: mx.array(value) for name, value in inputs.items()}
    if hasattr(model.language_model, "_rope_deltas"):  # Qwen keeps these from its last call
        model.language_model._rope_deltas = model.language_model._position_ids = None
    token_ids = mx.array([list(tokens)])
    if family == "gemma4":
        inputs["mm_token_type_ids"] = (token_ids == IMAGE_TOKEN).astype(mx.int32)
    logits = model(token_ids, inputs.pop("pixel_values", None), None, **inputs).logits[0]
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def processed(folder, family, images):
    """Return a model's inputs for pictures of their final size, by the family's own processor."""
    from PIL import Image

    images = [Image.fromarray(rgb) for rgb in images]
    options = json.loads((folder / "preprocessor_config.json").read_text())
    if family.startswith("qwen"):
        from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor
        from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

        if family == "qwen2_5_vl":
            options |= {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
        return dict(Qwen3VLImageProcessor(patch_size=4, **options)(images))
    if family == "idefics3":
        from transformers.models.idefics3.image_processing_pil_idefics3 import (
            Idefics3ImageProcessorPil,
        )

        return dict(Idefics3ImageProcessorPil(**options)([images], return_tensors="np"))
    if family == "mistral3":
        from mlx_vlm.models.pixtral.image_processing_pixtral import PixtralImageProcessor

        return dict(PixtralImageProcessor(patch_size=8, **options)(images))
    # Gemma's processors only scale the values of a picture that has its final size.
    scaled = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 255
    return {"pixel_values": 2 * scaled - 1 if family == "gemma3" else scaled}
