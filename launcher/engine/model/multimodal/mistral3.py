"""Mistral 3: Pixtral's tower on a grid of any size, with a token at the end of each row."""

from collections.abc import Sequence
from typing import ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.model.multimodal.mlx_vlm_compat import vision_model
from launcher.engine.model.multimodal.tower import (
    CLIP_MEAN,
    CLIP_STD,
    Config,
    Tower,
    Traits,
    normalization_of,
)
from launcher.memory.image_layouts import BoundedGridLayout


class Mistral3(Tower):
    PREFIXES: ClassVar = {
        # mlx-community's folders have one more level than the publisher's.
        "vision_model.vision_model": ("vision_tower.vision_model.", "vision_tower."),
        "projector": ("multi_modal_projector.",),
    }

    def __init__(self, config: Config, processor: Config) -> None:
        super().__init__(config, processor)
        stated = config["vision_config"]
        self.vision_model = vision_model("pixtral", stated | (stated.get("rope_parameters") or {}))
        vision = self.vision_model.vision_model.config
        self.feature_layer = int(config.get("vision_feature_layer", -1))
        self.projector = _Projector(config, vision.hidden_size)
        cell = vision.patch_size * self.projector.merge
        longest_edge = (processor.get("size") or {}).get("longest_edge", vision.image_size)
        max_side = min(longest_edge, vision.image_size)
        layout = BoundedGridLayout(
            marker="[IMG]",
            image_token="[IMG]",
            image_token_id=config.get("image_token_index", 10),
            min_pixels=cell**2,
            max_pixels=max_side**2,
            cell=cell,
            max_side=max_side,
            row_break="[IMG_BREAK]",
            after="[IMG_END]",
        )
        self.traits = Traits(
            layout=layout,
            width=vision.hidden_size,
            heads=vision.num_attention_heads,
            patches_per_token=self.projector.merge**2,
            **normalization_of(processor, CLIP_MEAN, CLIP_STD),
        )

    @property
    def layers(self) -> Sequence[nn.Module]:
        return list(self.vision_model.vision_model.transformer.layers)

    def encode(self, rgb: np.ndarray, dtype: mx.Dtype) -> mx.array:
        pixels = self.normalized(rgb, dtype)[None]
        _, hidden_states = self.vision_model(pixels, output_hidden_states=True)
        num_rows = len(rgb) // self.vision_model.vision_model.patch_size
        return self.projector(mx.unflatten(hidden_states[self.feature_layer][0], 0, (num_rows, -1)))


class _Projector(nn.Module):
    """Merges each square of patches to one token, and projects that to the text model's width."""

    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        text_width = config["text_config"]["hidden_size"]
        has_bias = config.get("multimodal_projector_bias", False)
        self.merge = config.get("spatial_merge_size", 2)
        self.norm = nn.RMSNorm(width, config["text_config"].get("rms_norm_eps", 1e-5))
        self.patch_merger = {"merging_layer": nn.Linear(width * self.merge**2, width, bias=False)}
        self.linear_1 = nn.Linear(width, text_width, bias=has_bias)
        self.linear_2 = nn.Linear(text_width, text_width, bias=has_bias)

    def __call__(self, grid: mx.array) -> mx.array:
        rows, columns, width = grid.shape
        shape = rows // self.merge, self.merge, columns // self.merge, self.merge, width
        squares = self.norm(grid).reshape(shape).transpose(0, 2, 4, 1, 3)
        merged = self.patch_merger["merging_layer"](squares.reshape(-1, width * self.merge**2))
        return self.linear_2(nn.gelu(self.linear_1(merged)))
