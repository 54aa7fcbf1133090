"""Some of a model's layers, with the face of a whole model.

The model's own code still runs, so that it makes its masks as it always does. The layers before the
stage hand their input on, the first of its own is given the hidden states that arrived, and the one
after it ends the pass. MLX is lazy, so no other weight is ever read.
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

_PLAIN = (KVCache, RotatingKVCache)


class _Reached(Exception):
    """The next stage's input."""


class PipelineStage(nn.Module):
    """Takes tokens if it is the first, and gives logits if it is the last.

    Otherwise it takes and gives hidden states, as one row of numbers for each token.
    """

    def __init__(self, model: nn.Module, sections: Sequence[LayerRange], blanks: list[Any]) -> None:
        super().__init__()
        self.layers = [model.layers[n] for section in sections for n in section.layers]
        borrowed = {id(a): a for section in sections for a in section.borrowed.values()}
        self.parts = [
            leaf for leaf in leaf_modules(model) if any(id(a) in borrowed for a in leaf.values())
        ]
        held = {id(array) for _, array in tree_flatten(self.parameters())}
        self.loose = [array for key, array in borrowed.items() if key not in held]
        set_private_attr(self, "takes", sections[0].takes)
        set_private_attr(self, "cache_indices", [n for section in sections for n in section.caches])
        set_private_attr(self, "_whole", model)
        set_private_attr(self, "_blanks", blanks)
        set_private_attr(
            self, "_stand_ins", _stand_ins(list(caches.flatten(blanks)), self.cache_indices)
        )
        if self.takes:
            patch(self.layers[0], _enter)

    def make_cache(self) -> list[Any]:
        blanks = list(caches.flatten(self._blanks))
        return [copy.deepcopy(blanks[index]) for index in self.cache_indices]

    def __call__(self, inputs: mx.array, cache: list[Any]) -> mx.array:
        """Given tokens in place of hidden states, as a trial does, it makes some up."""
        shape, first = inputs.shape[:2], self.layers[0]
        if self.takes:
            hidden = inputs if inputs.ndim > 2 else inputs_for(self, inputs)
            set_private_attr(first, "_arrived", hidden.reshape(*shape, *self.takes.shape))
            inputs = mx.zeros(shape, mx.int32)
        leaves = (cache[own] if own is not None else blank for own, blank in self._stand_ins)
        try:
            return self._whole(inputs, cache=caches.rebuild(self._blanks, leaves))
        except _Reached as reached:
            return reached.args[0].reshape(*shape, -1)
        finally:
            set_private_attr(first, "_arrived", None)


def cut(
    model: nn.Module, structure: CacheLayout, layers: range
) -> tuple[PipelineStage, CacheLayout]:
    """`layers` begins and ends at a cut. The model is of no other use afterwards."""
    sections, blocks = find_layer_ranges(model), model.layers
    for section in sections:
        if section.layers.stop <= layers.start:
            for number, extra in zip(section.layers, section.extra_outputs, strict=True):
                set_private_attr(blocks[number], "_extra_outputs", extra)
                patch(blocks[number], _pass_on)
        elif section.layers.start == layers.stop:
            set_private_attr(blocks[layers.stop], "_takes", section.takes)
            patch(blocks[layers.stop], _leave)
    stage = PipelineStage(
        model, [each for each in sections if each.layers[0] in layers], structure.caches
    )
    own = [structure.layers[index] for index in stage.cache_indices]
    return stage, replace(structure, caches=stage.make_cache(), layers=own)


def inputs_for(model: nn.Module, tokens: mx.array) -> mx.array:
    """What a model takes in a trial on these tokens. Hidden states differ as the tokens do."""
    if not (isinstance(model, PipelineStage) and model.takes):
        return tokens
    places = mx.arange(1, math.prod(model.takes.shape) + 1, dtype=mx.float32)
    return mx.sin((tokens[..., None] + 1) * places).astype(model.takes.dtype)


def _stand_ins(blanks: list[Any], own: list[int]) -> list[tuple[int | None, Any]]:
    """For each of the model's caches, which of the stage's it is given, and else a blank one.

    A model asks one cache of each kind for the mask and the position of all that are like it.
    """

    def kind(cache: Any) -> tuple[type, int | None]:
        return type(cache), getattr(cache, "max_size", None)

    def nearest(index: int) -> int | None:
        alike = [n for n in own if kind(blanks[n]) == kind(blanks[index])]
        plain = [n for n in own if type(blanks[n]) in _PLAIN and type(blanks[index]) in _PLAIN]
        return next((own.index(n) for n in (index, *alike, *plain) if n in own), None)

    return [(nearest(index), copy.deepcopy(blank)) for index, blank in enumerate(blanks)]


def _pass_on(_: Callable[..., Any], block: Any, hidden: mx.array, *__: Any, **___: Any) -> Any:
    extra = block._extra_outputs
    return hidden if extra is None else (hidden, *[None] * extra)


def _enter(call: Callable[..., Any], block: Any, _: mx.array, *args: Any, **kwargs: Any) -> Any:
    return call(block, block._arrived, *args, **kwargs)


def _leave(_: Callable[..., Any], block: Any, hidden: mx.array, *__: Any, **___: Any) -> Any:
    raise _Reached(hidden.astype(block._takes.dtype))
