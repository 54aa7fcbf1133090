"""Give recurrent state a fixed shape from the start, so that sequences' states can be stacked."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model import caches
from launcher.engine.model.mlx_lm_compat import ArraysCache

_LONGEST_TOKENS = 16  # the longest growing history that can be given a fixed size


def fix_state_sizes(model: nn.Module, blanks: list[Any]) -> bool:
    """Pad the growing state in `blanks` if that is safe, and return whether no state grows now.

    A history of token ids, as n-gram embeddings keep, counts as zeros before its start. So it can
    begin as zeros of its full length. Nothing is assumed about other state that grows.
    """
    recurrent_blanks = _recurrent_caches(blanks)
    if not recurrent_blanks:
        return True
    state = copy.deepcopy(blanks)

    def state_after(num_tokens: int) -> list[mx.array | None]:
        model(mx.zeros((1, num_tokens), mx.int32), cache=state)
        return [array for cache in _recurrent_caches(state) for array in cache.cache]

    first_shapes = _shapes(state_after(1))
    if _shapes(state_after(1)) == first_shapes:
        return True
    full = state_after(_LONGEST_TOKENS)
    if _shapes(state_after(1)) != _shapes(full):
        return False
    places = [(cache, index) for cache in recurrent_blanks for index in range(len(cache.cache))]
    grown = [
        (place, array)
        for place, array, shape in zip(places, full, first_shapes, strict=True)
        if array is not None and array.shape != shape
    ]
    if not all(mx.issubdtype(array.dtype, mx.integer) for _, array in grown):
        return False
    for (cache, index), array in grown:
        cache[index] = mx.zeros(array.shape, array.dtype)
    return True


def _recurrent_caches(state: list[Any]) -> list[Any]:
    return [cache for cache in caches.flatten(state) if type(cache) is ArraysCache]


def _shapes(arrays: list[mx.array | None]) -> list[tuple[int, ...] | None]:
    return [None if array is None else array.shape for array in arrays]
