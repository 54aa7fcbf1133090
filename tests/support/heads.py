"""Tiny models with tiny random draft heads.

A random head would never be accepted. So two rows of every output matrix are made large and
opposite: each prediction is then one of two tokens, and about every second draft token is right.
"""

import json

from tests.support.models import BASE, FAMILIES, write_model

_EXPERTS = {
    "model_type": "qwen3_5_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_ROPE = {
    "rope_parameters": {
        "type": "default",
        "mrope_section": [2, 1, 1],
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
    }
}
_GEMMA = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "global_head_dim": 64,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
    "rope_parameters": {
        "full_attention": {
            "partial_rotary_factor": 0.25,
            "rope_theta": 1000000.0,
            "rope_type": "proportional",
        },
        "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
    },
}
_ROUTER = {
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "attention_bias": False,
    "num_nextn_predict_layers": 1,
}
_GLM = {
    **FAMILIES["mla"],
    **_ROUTER,
    "model_type": "glm4_moe_lite",
    "qk_nope_head_dim": 32,  # wide enough to quantize
    "v_head_dim": 32,
}
_GLM_5 = {
    **FAMILIES["sparse-mla"],
    **_ROUTER,
    "model_type": "glm_moe_dsa",
    "index_topk": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}
_DFLASH = {
    **BASE,
    "model_type": "qwen3",
    "block_size": 4,
    "num_target_layers": 2,
    "dflash_config": {"mask_token_id": 300, "target_layer_ids": [0, 1]},
}


def _mtp(model_type, model):
    return model, {"model_type": model_type, "text_config": BASE | model}


def _assistant(model, **options):
    layers = {"hidden_size": 32, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    text = BASE | model | layers | {"layer_types": ["sliding_attention", "full_attention"]}
    head = {"model_type": "gemma4_assistant", "backbone_hidden_size": 64, "text_config": text}
    return model, head | options


# For each case, the changes to the model's configuration and the configuration of the head.
CASES = {
    "qwen": _mtp("qwen3_5_mtp", FAMILIES["hybrid"] | _ROPE),
    "qwen-experts": _mtp("qwen3_5_mtp", FAMILIES["hybrid"] | _ROPE | _EXPERTS),
    "gemma": _assistant(_GEMMA),
    "gemma-small": _assistant(
        _GEMMA | {"num_kv_shared_layers": 2},
        use_ordered_embeddings=True,
        num_centroids=8,
        centroid_intermediate_top_k=6,
    ),
    "glm": _mtp("glm4_moe_lite_mtp", _GLM),
    "glm-5": _mtp("glm_moe_dsa_mtp", _GLM_5),
    "dflash": (FAMILIES["hybrid"], _DFLASH),
    "dflash-sliding": (
        FAMILIES["dense"],
        _DFLASH | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16},
    ),
}


def favour_two_tokens(matrix):
    matrix[5] = 20 * matrix[5]
    matrix[6] = -matrix[5]


def write_target(folder, case, dtype="float32", bits=None):
    import mlx.core as mx

    write_model(folder, dtype=dtype, bits=bits, **CASES[case][0])
    tensors = read_tensors(folder)
    for array in (array for name, array in tensors.items() if "lm_head" in name):
        if array.dtype == mx.uint32:  # quantized: its scales and biases carry the size and sign
            array[6] = array[5]
        else:
            favour_two_tokens(array)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    return folder


def read_tensors(folder):
    import mlx.core as mx

    tensors = mx.load(str(folder / "model.safetensors"))
    mx.eval(tensors)
    return tensors


def randomized(head):
    """Give a module's norms and routers random weights too, and return all its tensors."""
    import mlx.core as mx
    from mlx.utils import tree_flatten

    tensors = dict(tree_flatten(head.parameters()))
    for name, array in tensors.items():
        if name.endswith("token_ordering"):
            tensors[name] = mx.random.permutation(len(array))
        elif name.endswith("cluster_of_token"):
            tensors[name] = mx.arange(len(array)) % 8
        elif array.ndim == 1 and mx.issubdtype(array.dtype, mx.floating):
            tensors[name] = mx.random.uniform(0.5, 1.5, array.shape)
        elif name.endswith("mlp.gate.weight"):
            tensors[name] = mx.random.normal(array.shape)
        elif name.endswith("embed_tokens.weight"):
            favour_two_tokens(array)
    head.load_weights(list(tensors.items()))
    return tensors


def save(folder, config, tensors):
    import mlx.core as mx

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    return folder


def write_head(folder, case, bits=None, **changes):
    """Write a head that is built by our own class, under the names that its releases use."""
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten

    from launcher.engine.spec_decode.heads import KINDS, kind_of_folder

    config = CASES[case][1] | changes
    mx.random.seed(1)
    head = KINDS[kind_of_folder(config)](config)
    randomized(head)
    if bits:
        nn.quantize(head, 32, bits)
        config |= {"quantization": {"group_size": 32, "bits": bits}}
    tensors = dict(tree_flatten(head.parameters()))
    if case.startswith("glm"):
        tensors = {f"mtp.{glm_name(name)}": array for name, array in tensors.items()}
    return save(folder, config, tensors)


def write_agreeing_pair(folder, mixing=0.1):
    """Write a Qwen model and a head that nearly agree on a broad distribution.

    The layers' outputs are scaled by `mixing`, and the head passes on a token's embedding. So both
    predict mostly from the last token, through the same output matrix.
    """
    import mlx.core as mx

    def quiet(tensors):
        outputs = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
        for name, array in tensors.items():
            if name.endswith(outputs):
                tensors[name] = mixing * array
            elif name.endswith("lm_head.weight"):
                tensors[name] = 6 * array
            elif name.endswith("embed_tokens.weight"):
                tensors[name] = array / array.std()
        return tensors

    model = write_model(folder / "model", **CASES["qwen"][0])
    mx.save_safetensors(str(model / "model.safetensors"), quiet(read_tensors(model)))
    tensors = quiet(read_tensors(write_head(folder / "head", "qwen")))
    tensors["fc.weight"] = mx.eye(*tensors["fc.weight"].shape)
    for name in ("norm.weight", "pre_fc_norm_embedding.weight"):
        tensors[name] = mx.ones_like(tensors[name])
    return model, save(folder / "head", CASES["qwen"][1], tensors)


def glm_name(name):
    return "shared_head_norm.weight" if name == "norm.weight" else name.removeprefix("layers.0.")


def put_inside(folder, model, head):
    """Write a copy of a Qwen model that has the head inside its checkpoint."""
    import shutil

    shutil.copytree(model, folder)
    inside = {f"language_model.mtp.{name}": array for name, array in read_tensors(head).items()}
    config = json.loads((model / "config.json").read_text())
    return save(folder, config, read_tensors(model) | inside)
