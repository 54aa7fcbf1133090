"""Qwen3.5 and later, Qwen3-VL and Qwen2.5-VL: a grid of any size, and positions on three axes."""

from collections.abc import Sequence
from typing import ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.model.multimodal.mlx_vlm_compat import vision_model
from launcher.engine.model.multimodal.tower import (
    CLIP_MEAN,
    CLIP_STD,
    HALVES,
    Config,
    RopeSections,
    Tower,
    Traits,
    normalization_of,
)
from launcher.memory.image_layouts import GridLayout


class Qwen3VL(Tower):
    """Qwen3-VL's tower. Qwen3.5 has the same one, without deep-stack features."""

    PREFIXES: ClassVar = {"vision_model": ("vision_tower.", "visual.", "language_model.visual.")}
    # The defaults, for what a checkpoint does not state.
    PACKAGE = "qwen3_vl"
    NORMALIZATION = HALVES, HALVES
    PIXEL_RANGE = 256**2, 4096**2
    ROPE_SECTIONS = RopeSections((24, 20, 20), is_interleaved=True)

    def __init__(self, config: Config, processor: Config) -> None:
        super().__init__(config, processor)
        self.vision_model = vision_model(
            self.PACKAGE, config["vision_config"] | {"model_type": self.PACKAGE}
        )
        vision = self.vision_model.config
        text = config.get("text_config") or config
        rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
        sections = self.ROPE_SECTIONS
        size = processor.get("size") or {}
        min_pixels, max_pixels = self.PIXEL_RANGE
        layout = GridLayout(
            marker="<|image_pad|>",
            around_marker=("<|vision_start|>", "<|vision_end|>"),
            image_token="<|image_pad|>",
            image_token_id=config["image_token_id"],
            cell=vision.patch_size * vision.spatial_merge_size,
            min_pixels=processor.get("min_pixels") or size.get("shortest_edge") or min_pixels,
            max_pixels=processor.get("max_pixels") or size.get("longest_edge") or max_pixels,
        )
        self.traits = Traits(
            layout=layout,
            width=vision.hidden_size,
            heads=vision.num_heads,
            patches_per_token=vision.spatial_merge_size**2,
            num_deepstack_layers=len(getattr(vision, "deepstack_visual_indexes", ())),
            rope_sections=RopeSections(
                rope.get("mrope_section", sections.sizes), sections.is_interleaved
            ),
            **normalization_of(processor, *self.NORMALIZATION),
        )

    @property
    def layers(self) -> Sequence[nn.Module]:
        return list(self.vision_model.blocks)

    def encode(self, rgb: np.ndarray, dtype: mx.Dtype) -> mx.array:
        embeddings, deepstack_features = self.vision_model(*self.patches(rgb, dtype))
        return mx.concatenate([embeddings, *deepstack_features], axis=-1)

    def patches(self, rgb: np.ndarray, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
        """Return the patches, with those of one token together, and their grid as (1, h, w).

        The tower takes a patch of several frames, so a picture is a video that stands still.
        """
        vision = self.vision_model.config
        side = vision.patch_size
        merge = vision.spatial_merge_size
        rows = rgb.shape[0] // side
        columns = rgb.shape[1] // side
        shape = rows // merge, merge, side, columns // merge, merge, side, 3
        patches = self.normalized(rgb, dtype).reshape(shape).transpose(0, 3, 1, 4, 6, 2, 5)
        frames = mx.repeat(patches.reshape(-1, 3, 1, side**2), vision.temporal_patch_size, axis=2)
        return frames.flatten(1), mx.array([[1, rows, columns]])


class Qwen3_5(Qwen3VL):
    ROPE_SECTIONS = RopeSections((11, 11, 10), is_interleaved=True)


class Qwen2_5VL(Qwen3VL):
    PACKAGE = "qwen2_5_vl"
    NORMALIZATION = CLIP_MEAN, CLIP_STD
    PIXEL_RANGE = 56**2, 3584**2
    ROPE_SECTIONS = RopeSections((16, 24, 24), is_interleaved=False)

    def encode(self, rgb: np.ndarray, dtype: mx.Dtype) -> mx.array:
        return self.vision_model(*self.patches(rgb, dtype))
