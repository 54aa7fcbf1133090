"""One sequence's state. Each sequence owns its caches, so a batch has no padding and no copies."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import cache as stock

SINK_TOKENS = 4  # attention collapses when the first tokens leave its window


class BoundedKVCache(stock.RotatingKVCache):
    """`kv.max_size`: the first tokens and the latest, however the prompt was cut into chunks."""

    def __init__(self, max_size: int) -> None:
        super().__init__(max_size, keep=SINK_TOKENS)

    def make_mask(self, N: int, window_size: int | None = None, return_array: bool = False) -> Any:
        if N == 1:
            return None
        past = min(self.offset, self.max_size - 1)
        query, key = mx.arange(past, past + N)[:, None], mx.arange(past + N)
        return (key <= query) & ((key < self.keep) | (key > query - (self.max_size - self.keep)))


def is_full(cache: Any) -> bool:
    return type(cache) in (stock.KVCache, stock.QuantizedKVCache)


def is_sliding(cache: Any) -> bool:
    return type(cache) in (stock.RotatingKVCache, BoundedKVCache)


def is_recurrent(cache: Any) -> bool:
    return type(cache) is stock.ArraysCache


def flatten(caches: Any) -> Iterator[Any]:
    for cache in caches:
        if isinstance(cache, stock.CacheList):
            yield from flatten(cache.caches)
        elif cache is not None:
            yield cache


def rebuild(
    caches: Iterable[Any], leaf: Callable[[int, Any], Any], index: Iterator[int] | None = None
) -> list[Any]:
    """The same structure, with each cache replaced by `leaf(its index, the cache)`.

    No recursive closure here: it would be a cycle that keeps states alive until a collection.
    """
    index, rebuilt = index or count(), []
    for cache in caches:
        if isinstance(cache, stock.CacheList):
            rebuilt.append(stock.CacheList(*rebuild(cache.caches, leaf, index)))
        else:
            rebuilt.append(None if cache is None else leaf(next(index), cache))
    return rebuilt


def arrays_of(cache: Any) -> list[mx.array]:
    return [value for _, value in tree_flatten(vars(cache)) if isinstance(value, mx.array)]


def detach(cache: Any) -> list[mx.array]:
    """Copy out state that is a slice of a chunk or a batch, which it would keep alive."""
    if is_recurrent(cache):
        cache.cache = [None if array is None else mx.contiguous(array) for array in cache.cache]
    elif is_sliding(cache) and cache.keys is not None:
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
    return arrays_of(cache)


@dataclass(eq=False)
class State:
    caches: list[Any]  # as the model's make_cache arranges them
    length: int = 0
    capacity: int = 0
    pages: list[Any] = field(default_factory=list)  # hold the full layers' KV when it is paged

    def __post_init__(self) -> None:
        self.leaves = list(flatten(self.caches))

    def reserve(self, capacity: int) -> None:
        """Make the caches grow to exactly `capacity` tokens, one layer's copy at a time."""
        for cache in self.leaves:
            if is_sliding(cache):
                cache.step = capacity - self.length
            elif is_full(cache) and capacity != self.capacity:
                cache.step = capacity
                if cache.keys is not None:
                    self._resize(cache, capacity)
        self.capacity = capacity

    def rewind(self, length: int) -> None:
        for cache in filter(is_full, self.leaves):
            cache.offset = min(cache.offset, length)
        self.length = length

    def fork(self, length: int, capacity: int) -> "State":
        """A copy of the first `length` tokens. Only full attention can be cut short."""
        twin = State(copy.deepcopy(self.caches), self.length)
        twin.rewind(length)
        twin.reserve(capacity)
        return twin

    def _resize(self, cache: Any, capacity: int) -> None:
        def resized(old: mx.array) -> mx.array:
            new = mx.zeros((*old.shape[:-2], capacity, old.shape[-1]), old.dtype)
            new[..., : self.length, :] = old[..., : self.length, :]
            return new

        cache.keys, cache.values = tree_map(resized, (cache.keys, cache.values))
        mx.eval(cache.keys, cache.values)
