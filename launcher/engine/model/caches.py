"""Walking the list of caches that an mlx-lm model takes."""

from collections.abc import Iterable, Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from launcher.engine.model.mlx_lm_compat import ArraysCache, CacheList


def flatten(caches: Iterable[Any]) -> Iterator[Any]:
    for cache in caches:
        if isinstance(cache, CacheList):
            yield from flatten(cache.caches)
        elif cache is not None:
            yield cache


def rebuild(caches: Iterable[Any], leaves: Iterator[Any]) -> list[Any]:
    """The same structure, with the next of `leaves` in each cache's place."""
    rebuilt: list[Any] = []
    for cache in caches:
        if isinstance(cache, CacheList):
            rebuilt.append(CacheList(*rebuild(cache.caches, leaves)))
        else:
            rebuilt.append(None if cache is None else next(leaves))
    return rebuilt


def arrays_of(cache: Any) -> list[mx.array]:
    return [value for _, value in tree_flatten(vars(cache)) if isinstance(value, mx.array)]


def stack(caches: list[Any]) -> Any:
    """One recurrent layer's states as a batch. They are of equal size, so nothing is padded."""
    stacked = ArraysCache(len(caches[0].cache))
    for index, parts in enumerate(zip(*(cache.cache for cache in caches), strict=True)):
        if known := [part for part in parts if part is not None]:
            filled = [mx.zeros_like(known[0]) if part is None else part for part in parts]
            stacked[index] = mx.concatenate(filled)
    return stacked
