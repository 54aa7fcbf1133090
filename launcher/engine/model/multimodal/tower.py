"""The base of the vision families: a tower and its projector, which turn pixels into embeddings."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.model.forward_batch import Bidirectional
from launcher.engine.model.patching import patched
from launcher.memory.image_layouts import ImageLayout
from launcher.memory.vision_spec import SCORE_BLOCK_BYTES

Config = dict[str, Any]

HALVES = (0.5, 0.5, 0.5)
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class RopeSections:
    """How M-RoPE divides a head's rotary frequencies between time, rows and columns."""

    sizes: Sequence[int]
    is_interleaved: bool

    def axes(self, num_frequencies: int) -> list[int]:
        """Return the axis whose position turns each frequency."""
        if self.is_interleaved:
            return [
                index % 3 if index // 3 < self.sizes[index % 3] else 0
                for index in range(num_frequencies)
            ]
        axes = [axis for axis, size in enumerate(self.sizes) for _ in range(size)]
        return (axes + [0] * num_frequencies)[:num_frequencies]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What the engine must know of a family, besides how it encodes a picture."""

    layout: ImageLayout
    width: int  # of a patch's hidden state
    heads: int
    patches_per_token: int
    pass_patches: int = 0  # the patches of one tile; 0 if the tower takes a picture whole
    mean: Sequence[float]
    std: Sequence[float]
    # The text model multiplies its embeddings by this, and a picture's must not be.
    embedding_scale: float = 1
    # Further embeddings are added to the output of so many of the text model's first layers.
    num_deepstack_layers: int = 0
    rope_sections: RopeSections | None = None
    bidirectional: Bidirectional = None  # the layers in which a picture's tokens see one another


class Tower(nn.Module, ABC):
    """One family's tower. A subclass is built from config.json and the image processor's config.

    Its `vision_model` comes from mlx-vlm.
    """

    # For each child, the names that checkpoints give it, without any leading "model.". The first is
    # the one that mlx-vlm saves.
    PREFIXES: ClassVar[Mapping[str, tuple[str, ...]]]

    traits: Traits
    vision_model: nn.Module

    @abstractmethod
    def __init__(self, config: Config, processor: Config) -> None:
        super().__init__()

    @property
    @abstractmethod
    def layers(self) -> Sequence[nn.Module]:
        """The transformer's blocks, between which encoding can pause."""

    @abstractmethod
    def encode(self, rgb: np.ndarray, dtype: mx.Dtype) -> mx.array:
        """Return a row for each image token: its embedding, and then any deep-stack features.

        `rgb` is `[height, width, 3]`, of a size that the layout chose.
        """

    def own_weights(self, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
        """Pick the tower's tensors out of a checkpoint's, with its own names and in MLX's order."""
        weights = {}
        for key, array in tensors.items():
            name = key.removeprefix("model.")
            for child, prefixes in self.PREFIXES.items():
                if prefix := next(filter(name.startswith, prefixes), None):
                    weights[f"{child}.{name.removeprefix(prefix)}"] = array
        return dict(self.vision_model.sanitize(weights))

    def stored_weights(self, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
        """Pick the tower's tensors out of a checkpoint's, as mlx-vlm would save them."""
        weights = {}
        for name, array in self.own_weights(tensors).items():
            child = next(child for child in self.PREFIXES if name.startswith(f"{child}."))
            weights[self.PREFIXES[child][0] + name.removeprefix(f"{child}.")] = array
        return weights

    def normalized(self, rgb: np.ndarray, dtype: mx.Dtype) -> mx.array:
        pixels = mx.array(rgb).astype(mx.float32) / 255
        return ((pixels - mx.array(self.traits.mean)) / mx.array(self.traits.std)).astype(dtype)

    def __call__(self, rgb: np.ndarray, dtype: mx.Dtype, is_fused: bool) -> deque[mx.array]:
        """Return lazy arrays to evaluate in turn, of which the last is the result of `encode`.

        A stage is the patches' embedding, a layer's attention, or its MLP, so no two of those hold
        their temporaries at once. Unless it `is_fused`, attention is divided further.
        """
        stages: deque[mx.array] = deque()

        def note_input(
            call: Callable[..., mx.array], module: nn.Module, x: mx.array, *args: Any, **kwargs: Any
        ) -> mx.array:
            stages.append(x)
            return call(module, x, *args, **kwargs)

        def note_output(call: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
            stages.append(call(*args, **kwargs))
            return stages[-1]

        def attend(
            call: Callable[..., mx.array],
            queries: mx.array,
            keys: mx.array,
            values: mx.array,
            scale: float,
            mask: Any = None,
        ) -> mx.array:
            if not queries.size:  # Qwen2.5-VL has empty windows where its grid divides evenly
                return queries
            # A tower's mask hides only padding and other pictures, and there is neither.
            batch_size, heads, num_queries, _ = queries.shape
            block_size = max(SCORE_BLOCK_BYTES // (4 * batch_size * heads * keys.shape[2]), 1)
            if is_fused or num_queries <= block_size:
                return call(queries, keys, values, scale=scale)
            blocks = [
                call(queries[:, :, start : start + block_size], keys, values, scale=scale)
                for start in range(0, num_queries, block_size)
            ]
            stages.extend(blocks)
            return mx.concatenate(blocks, axis=2)

        with (
            patched([self.layers[0], *filter(None, map(mlp_of, self.layers))], note_input),
            patched(self.layers, note_output),
            patched([mx.fast], attend, "scaled_dot_product_attention"),
        ):
            features = self.encode(rgb, dtype)
        result = deque([*stages, (features / self.traits.embedding_scale).astype(dtype)])
        stages.clear()  # the patches' classes outlive this call, and must not keep arrays alive
        return result


def mlp_of(layer: nn.Module) -> nn.Module | None:
    return layer.get("mlp") or layer.get("feed_forward")


def normalization_of(processor: Config, mean: Sequence[float], std: Sequence[float]) -> Config:
    """Return the `mean` and `std` of `Traits`: the image processor's, or else the family's own."""
    return {"mean": processor.get("image_mean") or mean, "std": processor.get("image_std") or std}
