"""Helpers for the nested list of cache objects that an mlx-lm model takes."""

from collections.abc import Iterable, Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from launcher.engine.model.mlx_lm_compat import ArraysCache, CacheList


def flatten(caches: Iterable[Any]) -> Iterator[Any]:
    """Yield the caches in order, looking inside each `CacheList` and skipping None."""
    for cache in caches:
        if isinstance(cache, CacheList):
            yield from flatten(cache.caches)
        elif cache is not None:
            yield cache


def rebuild(caches: Iterable[Any], leaves: Iterator[Any]) -> list[Any]:
    """Return the same nesting as `caches`, with the next of `leaves` in each cache's place."""
    rebuilt: list[Any] = []
    for cache in caches:
        if isinstance(cache, CacheList):
            rebuilt.append(CacheList(*rebuild(cache.caches, leaves)))
        else:
            rebuilt.append(None if cache is None else next(leaves))
    return rebuilt


def arrays_of(cache: Any) -> list[mx.array]:
    """Return every array that a cache object holds."""
    return [value for _, value in tree_flatten(vars(cache)) if isinstance(value, mx.array)]


def stack(caches: list[Any]) -> Any:
    """Stack several sequences' states of one recurrent layer. Equal sizes need no padding."""
    stacked = ArraysCache(len(caches[0].cache))
    for index, parts in enumerate(zip(*(cache.cache for cache in caches), strict=True)):
        present = [part for part in parts if part is not None]
        if present:
            filled = [mx.zeros_like(present[0]) if part is None else part for part in parts]
            stacked[index] = mx.concatenate(filled)
    return stacked
