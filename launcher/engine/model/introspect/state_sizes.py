"""Recurrent state that is short at first. Rows can be stacked only if theirs have one shape."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model import caches
from launcher.engine.model.mlx_lm_compat import ArraysCache

_LONGEST_TOKENS = 16  # of a history that is started at its full length


def fix_state_sizes(model: nn.Module, blanks: list[Any]) -> bool:
    """Whether all recurrent state has one size from the first token on, once `blanks` are changed.

    A history of token ids, as n-gram embeddings keep, reads zeros before its start. So it can begin
    as zeros of its full length. Nothing is assumed of other state that grows.
    """
    if not (own := _recurrent(blanks)):
        return True
    state = copy.deepcopy(blanks)

    def feed(tokens: int) -> list[mx.array | None]:
        model(mx.zeros((1, tokens), mx.int32), cache=state)
        return [array for cache in _recurrent(state) for array in cache.cache]

    first = _shapes(feed(1))
    if _shapes(feed(1)) == first:
        return True
    full = feed(_LONGEST_TOKENS)
    if _shapes(feed(1)) != _shapes(full):
        return False
    places = [(cache, index) for cache in own for index in range(len(cache.cache))]
    grown = [
        (place, array)
        for place, array, shape in zip(places, full, first, strict=True)
        if array is not None and array.shape != shape
    ]
    if not all(mx.issubdtype(array.dtype, mx.integer) for _, array in grown):
        return False
    for (cache, index), array in grown:
        cache[index] = mx.zeros(array.shape, array.dtype)
    return True


def _recurrent(state: list[Any]) -> list[Any]:
    return [cache for cache in caches.flatten(state) if type(cache) is ArraysCache]


def _shapes(arrays: list[mx.array | None]) -> list[tuple[int, ...] | None]:
    return [None if array is None else array.shape for array in arrays]
