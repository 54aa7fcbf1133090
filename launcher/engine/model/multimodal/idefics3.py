"""SmolVLM and Idefics3: square tiles, each encoded by itself, and one tile of the whole picture."""

from collections.abc import Sequence
from typing import ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.model.multimodal.mlx_vlm_compat import vision_model
from launcher.engine.model.multimodal.tower import HALVES, Config, Tower, Traits, normalization_of
from launcher.memory.image_layouts import TiledLayout

# transformers leaves its defaults out of a saved configuration.
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}


class Idefics3(Tower):
    PREFIXES: ClassVar = {
        "vision_model": ("vision_model.",),
        "projection": ("connector.modality_projection.proj.",),
    }

    def __init__(self, config: Config, processor: Config) -> None:
        super().__init__(config, processor)
        vision = _DEFAULTS | config["vision_config"] | {"model_type": "idefics3"}
        self.vision_model = vision_model("idefics3", vision)
        self.merge = config.get("scale_factor", 2)
        self.projection = nn.Linear(
            vision["hidden_size"] * self.merge**2, config["text_config"]["hidden_size"], bias=False
        )
        tile = vision["image_size"]
        tile_patches = (tile // vision["patch_size"]) ** 2
        longest_edge = (processor.get("size") or {}).get("longest_edge", 4 * tile)
        max_tiles = -(-longest_edge // tile) if processor.get("do_image_splitting", True) else 1
        layout = TiledLayout(
            marker="<image>",
            image_token="<image>",
            image_token_id=config["image_token_id"],
            resample="LANCZOS",
            min_pixels=tile**2,
            max_pixels=(max_tiles * tile) ** 2,
            tile=tile,
            tile_tokens=tile_patches // self.merge**2,
            max_tiles=max_tiles,
            separator="<fake_token_around_image>",
            tile_label="<row_{row}_col_{column}>",
            overview_label="<global-img>",
        )
        self.traits = Traits(
            layout=layout,
            width=vision["hidden_size"],
            heads=vision["num_attention_heads"],
            patches_per_token=self.merge**2,
            pass_patches=tile_patches,
            **normalization_of(processor, HALVES, HALVES),
        )

    @property
    def layers(self) -> Sequence[nn.Module]:
        """The blocks and the projection, so that no tile's hidden state waits for later tiles."""
        return [*self.vision_model.encoder.layers, self.projection]

    def encode(self, rgb: np.ndarray, dtype: mx.Dtype) -> mx.array:
        from PIL import Image

        side = self.vision_model.embeddings.image_size
        tiles = [
            rgb[top : top + side, left : left + side]
            for top in range(0, rgb.shape[0], side)
            for left in range(0, rgb.shape[1], side)
        ]
        if len(tiles) > 1:
            overview = Image.fromarray(rgb).resize((side, side), Image.Resampling.LANCZOS)
            tiles.append(np.asarray(overview))
        return mx.concatenate([self._encode_tile(tile, dtype) for tile in tiles])

    def _encode_tile(self, tile: np.ndarray, dtype: mx.Dtype) -> mx.array:
        """Run the tower, and project each square of `merge` patches a side to one token."""
        hidden = self.vision_model(self.normalized(tile, dtype)[None])[0]
        side = self.vision_model.embeddings.num_patches_per_side // self.merge
        squares = hidden.reshape(side, self.merge, side, -1).swapaxes(1, 2)
        return self.projection(squares.reshape(side**2, -1))
