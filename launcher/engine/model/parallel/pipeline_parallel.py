"""A pipeline stage: a range of a model's layers, with the interface of a whole model.

The model's own code still runs, so that it builds its masks as usual. Layers before the stage
return their input unchanged. The stage's first layer gets the hidden states that were received,
and the layer after the stage ends the pass. MLX is lazy, so no other weight is ever read.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher.engine.model import caches
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.mlx_lm_compat import KVCache, RotatingKVCache
from launcher.engine.model.parallel.layer_ranges import LayerRange, find_layer_ranges
from launcher.engine.model.patching import leaf_modules, patch, set_private_attr

_PLAIN_CACHES = (KVCache, RotatingKVCache)


class _StageEnded(Exception):
    """Raised to end the model's call early. Its argument is the next stage's input."""


class PipelineStage(nn.Module):
    """One rank's layers. The first stage takes tokens, and the last returns logits.

    Between stages, hidden states pass as one flat row of numbers for each token.
    """

    def __init__(
        self, model: nn.Module, layer_ranges: Sequence[LayerRange], blanks: list[Any]
    ) -> None:
        super().__init__()
        self.layers = [
            model.layers[number] for layer_range in layer_ranges for number in layer_range.layers
        ]
        borrowed = {
            id(array): array
            for layer_range in layer_ranges
            for array in layer_range.borrowed.values()
        }
        # Weights outside the layers, such as the embedding, become parameters of the stage too.
        self.parts = [
            leaf
            for leaf in leaf_modules(model)
            if any(id(array) in borrowed for array in leaf.values())
        ]
        owned = {id(array) for _, array in tree_flatten(self.parameters())}
        self.loose = [array for key, array in borrowed.items() if key not in owned]
        set_private_attr(self, "takes", layer_ranges[0].takes)
        set_private_attr(
            self,
            "cache_indices",
            [index for layer_range in layer_ranges for index in layer_range.caches],
        )
        set_private_attr(self, "_full_model", model)
        set_private_attr(self, "_blanks", blanks)
        set_private_attr(
            self, "_cache_sources", _cache_sources(list(caches.flatten(blanks)), self.cache_indices)
        )
        if self.takes:
            patch(self.layers[0], _enter_stage)

    def make_cache(self) -> list[Any]:
        blanks = list(caches.flatten(self._blanks))
        return [copy.deepcopy(blanks[index]) for index in self.cache_indices]

    def __call__(self, inputs: mx.array, cache: list[Any]) -> mx.array:
        """Run the stage. If a check passes tokens to a later stage, make up hidden states."""
        shape = inputs.shape[:2]
        first = self.layers[0]
        if self.takes:
            hidden = inputs if inputs.ndim > 2 else inputs_for(self, inputs)
            set_private_attr(first, "_arrived", hidden.reshape(*shape, *self.takes.shape))
            inputs = mx.zeros(shape, mx.int32)
        leaves = (blank if index is None else cache[index] for index, blank in self._cache_sources)
        try:
            return self._full_model(inputs, cache=caches.rebuild(self._blanks, leaves))
        except _StageEnded as ended:
            return ended.args[0].reshape(*shape, -1)
        finally:
            set_private_attr(first, "_arrived", None)


def cut(
    model: nn.Module, cache_layout: CacheLayout, layers: range
) -> tuple[PipelineStage, CacheLayout]:
    """Return the stage that runs `layers`, and its cache layout. The full model is then unusable.

    `layers` must begin and end at boundaries of `find_layer_ranges`.
    """
    layer_ranges = find_layer_ranges(model)
    blocks = model.layers
    for layer_range in layer_ranges:
        if layer_range.layers.stop <= layers.start:
            for number, extra in zip(layer_range.layers, layer_range.extra_outputs, strict=True):
                set_private_attr(blocks[number], "_extra_outputs", extra)
                patch(blocks[number], _skip_layer)
        elif layer_range.layers.start == layers.stop:
            set_private_attr(blocks[layers.stop], "_takes", layer_range.takes)
            patch(blocks[layers.stop], _leave_stage)
    stage = PipelineStage(
        model,
        [layer_range for layer_range in layer_ranges if layer_range.layers[0] in layers],
        cache_layout.caches,
    )
    stage_layers = [cache_layout.layers[index] for index in stage.cache_indices]
    return stage, replace(cache_layout, caches=stage.make_cache(), layers=stage_layers)


def inputs_for(model: nn.Module, tokens: mx.array) -> mx.array:
    """Return test input for a model or stage: the tokens, or hidden states that vary with them."""
    if not (isinstance(model, PipelineStage) and model.takes):
        return tokens
    frequencies = mx.arange(1, math.prod(model.takes.shape) + 1, dtype=mx.float32)
    return mx.sin((tokens[..., None] + 1) * frequencies).astype(model.takes.dtype)


def _cache_sources(blanks: list[Any], stage_indices: list[int]) -> list[tuple[int | None, Any]]:
    """For each cache of the full model, return a stage cache's index (or None) and a blank cache.

    A model asks one cache of each kind for the mask and position of all caches of that kind. That
    cache may belong to another stage, so the most similar one of this stage takes its place.
    """

    def kind(cache: Any) -> tuple[type, int | None]:
        return type(cache), getattr(cache, "max_size", None)

    def nearest(index: int) -> int | None:
        alike = [
            other_index
            for other_index in stage_indices
            if kind(blanks[other_index]) == kind(blanks[index])
        ]
        plain = [
            other_index
            for other_index in stage_indices
            if type(blanks[other_index]) in _PLAIN_CACHES and type(blanks[index]) in _PLAIN_CACHES
        ]
        return next(
            (
                stage_indices.index(other_index)
                for other_index in (index, *alike, *plain)
                if other_index in stage_indices
            ),
            None,
        )

    return [(nearest(index), copy.deepcopy(blank)) for index, blank in enumerate(blanks)]


def _skip_layer(_: Callable[..., Any], block: Any, hidden: mx.array, *__: Any, **___: Any) -> Any:
    extra = block._extra_outputs
    return hidden if extra is None else (hidden, *[None] * extra)


def _enter_stage(
    call: Callable[..., Any], block: Any, _: mx.array, *args: Any, **kwargs: Any
) -> Any:
    return call(block, block._arrived, *args, **kwargs)


def _leave_stage(_: Callable[..., Any], block: Any, hidden: mx.array, *__: Any, **___: Any) -> Any:
    raise _StageEnded(hidden.astype(block._takes.dtype))
