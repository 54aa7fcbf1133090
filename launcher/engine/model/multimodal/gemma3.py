"""Gemma 3: one square for every picture, whose tokens see one another in all layers."""

import math
from collections.abc import Sequence
from typing import ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.model.multimodal.mlx_vlm_compat import vision_model
from launcher.engine.model.multimodal.tower import HALVES, Config, Tower, Traits, normalization_of
from launcher.memory.image_layouts import SquareLayout


class Gemma3(Tower):
    PREFIXES: ClassVar = {
        "vision_model.vision_model": ("vision_tower.vision_model.", "vision_tower."),
        "projector": ("multi_modal_projector.",),
    }

    def __init__(self, config: Config, processor: Config) -> None:
        super().__init__(config, processor)
        vision = config["vision_config"]
        text_width = config["text_config"]["hidden_size"]
        self.vision_model = vision_model("gemma3", vision)
        num_tokens = config.get("mm_tokens_per_image", 256)
        self.projector = _Projector(vision, text_width, num_tokens)
        side = vision["image_size"]
        layout = SquareLayout(
            marker="<start_of_image>",
            image_token="<image_soft_token>",
            image_token_id=config.get("image_token_index", 262144),
            resample="BILINEAR",
            min_pixels=side**2,
            max_pixels=side**2,
            side=side,
            tokens=num_tokens,
            before="\n\n<start_of_image>",
            after="<end_of_image>\n\n",
        )
        self.traits = Traits(
            layout=layout,
            width=vision["hidden_size"],
            heads=vision["num_attention_heads"],
            patches_per_token=(side // vision["patch_size"]) ** 2 // num_tokens,
            embedding_scale=mx.array(text_width**0.5, mx.bfloat16).item(),  # as mlx-lm rounds it
            bidirectional="all",
            **normalization_of(processor, HALVES, HALVES),
        )

    @property
    def layers(self) -> Sequence[nn.Module]:
        return list(self.vision_model.vision_model.encoder.layers)

    def encode(self, rgb: np.ndarray, dtype: mx.Dtype) -> mx.array:
        return self.projector(self.vision_model(self.normalized(rgb, dtype)[None])[0])


class _Projector(nn.Module):
    """Averages each square of patches to one token, and projects that to the text model's width."""

    def __init__(self, vision: Config, text_width: int, num_tokens: int) -> None:
        super().__init__()
        width = vision["hidden_size"]
        self.mm_input_projection_weight = mx.zeros((width, text_width))
        self.mm_soft_emb_norm = nn.RMSNorm(width, vision.get("layer_norm_eps", 1e-6))
        self.side = math.isqrt(num_tokens)

    def __call__(self, hidden: mx.array) -> mx.array:
        merge = math.isqrt(hidden.shape[1]) // self.side
        pooled = hidden.reshape(self.side, merge, self.side, merge, -1).mean(axis=(1, 3))
        norm = self.mm_soft_emb_norm
        normed = mx.fast.rms_norm(pooled.flatten(0, 1), 1 + norm.weight, norm.eps)
        return normed @ self.mm_input_projection_weight
