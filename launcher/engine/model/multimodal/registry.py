"""The vision families, and building one's tower from a checkpoint's files."""

from collections.abc import Mapping
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from launcher.checkpoint.files import IMAGE_PROCESSOR_CONFIGS, dispensable_json
from launcher.engine.model.multimodal.gemma3 import Gemma3
from launcher.engine.model.multimodal.gemma4 import Gemma4
from launcher.engine.model.multimodal.idefics3 import Idefics3
from launcher.engine.model.multimodal.mistral3 import Mistral3
from launcher.engine.model.multimodal.qwen import Qwen2_5VL, Qwen3_5, Qwen3VL
from launcher.engine.model.multimodal.tower import Config, Tower

# By the `model_type` of config.json.
FAMILIES: dict[str, type[Tower]] = {
    "qwen3_5": Qwen3_5,
    "qwen3_5_moe": Qwen3_5,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen2_5_vl": Qwen2_5VL,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "mistral3": Mistral3,
}


def new_tower(folder: Path, config: Config) -> Tower:
    """Build the tower that a model's configuration describes, with lazy random weights."""
    own_file, combined_file = (dispensable_json(folder / name) for name in IMAGE_PROCESSOR_CONFIGS)
    processor = {**own_file, **(combined_file.get("image_processor") or {})}
    return FAMILIES[config["model_type"]](config, processor).eval()


def set_weights(tower: Tower, weights: Mapping[str, mx.array], config: Config) -> None:
    """Give a tower its `own_weights`, and quantize the layers that they hold quantized."""

    def quantization(path: str, module: nn.Module) -> Config | bool:
        if f"{path}.scales" not in weights:
            return False
        width = module.weight.shape[-1]
        return {
            "group_size": width // weights[f"{path}.scales"].shape[-1],
            "bits": 32 * weights[f"{path}.weight"].shape[-1] // width,
            "mode": "affine" if f"{path}.biases" in weights else config["quantization"]["mode"],
        }

    nn.quantize(tower, class_predicate=quantization)
    tower.load_weights(list(weights.items()))
