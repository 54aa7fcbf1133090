"""Gemma 4: a grid with a fixed budget of tokens. In the larger models they see one another."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.model.multimodal.mlx_vlm_compat import vision_model
from launcher.engine.model.multimodal.tower import Config, Tower, Traits
from launcher.engine.model.patching import patch
from launcher.memory.image_layouts import FilledGridLayout

_MIN_TOKENS = 70  # the smallest budget that the models were trained with
_CLIP_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


class Gemma4(Tower):
    PREFIXES: ClassVar = {
        "vision_model": ("vision_tower.",),
        "projection": ("embed_vision.embedding_projection.",),
    }

    def __init__(self, config: Config, processor: Config) -> None:
        super().__init__(config, processor)
        text = config["text_config"]
        self.vision_model = vision_model("gemma4", config["vision_config"])
        patch(self.vision_model.patch_embedder, _look_up_positions, "_position_embeddings")
        vision = self.vision_model.config
        self.projection = nn.Linear(vision.hidden_size, text["hidden_size"], bias=False)
        cell = vision.patch_size * vision.pooling_kernel_size
        max_tokens = processor.get("max_soft_tokens", vision.default_output_length)
        layout = FilledGridLayout(
            marker="<|image|>",
            image_token="<|image|>",
            image_token_id=config["image_token_id"],
            min_pixels=min(_MIN_TOKENS, max_tokens) * cell**2,
            max_pixels=max_tokens * cell**2,
            cell=cell,
            before="<|image>",
            after="<image|>",
        )
        self.traits = Traits(
            layout=layout,
            width=vision.hidden_size,
            heads=vision.num_attention_heads,
            patches_per_token=vision.pooling_kernel_size**2,
            mean=(0, 0, 0),  # the tower centres the pixels itself
            std=(1, 1, 1),
            embedding_scale=text["hidden_size"] ** 0.5,
            bidirectional=(
                "sliding" if text.get("use_bidirectional_attention") == "vision" else None
            ),
        )

    @property
    def layers(self) -> Sequence[nn.Module]:
        return list(self.vision_model.encoder.layers)

    def own_weights(self, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
        unused = () if self.vision_model.config.use_clipped_linears else _CLIP_BOUNDS
        weights = super().own_weights(tensors)
        return {name: array for name, array in weights.items() if not name.endswith(unused)}

    def encode(self, rgb: np.ndarray, dtype: mx.Dtype) -> mx.array:
        hidden = self.vision_model(self.normalized(rgb, mx.float32).transpose(2, 0, 1)[None])[0]
        return self.projection(
            mx.fast.rms_norm(hidden, None, self.vision_model.config.rms_norm_eps)
        )


def _look_up_positions(
    _call: object, embedder: nn.Module, positions: mx.array, _padding: mx.array
) -> mx.array:
    """Index the tables of columns and rows. mlx-vlm's one-hot matrix would take 360 MB."""
    columns, rows = embedder.position_embedding_table
    return columns[positions[..., 0]] + rows[positions[..., 1]]
