"""The portable store for recurrent and opaque layers. A slot holds mlx-lm's own cache objects."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as stock

from launcher.engine.model import caches
from launcher.engine.model.backend import Blocks, Shown
from launcher.engine.model.layers import Layer
from launcher.engine.model.layout import Layout
from launcher.engine.model.views import SequenceViews


class SlotStore:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self._blanks = [layer.blank for layer in layers]
        self._slots: dict[int, list[Any]] = {}
        # Rows that decode together have their state in one batch, for as long as they stay so.
        self._batch: list[int] = []
        self._stacked: list[Any] = []

    def hold(self, blocks: Blocks) -> None:
        for slot in blocks:
            if slot not in self._slots:
                self._slots[slot] = copy.deepcopy(self._blanks)

    def free(self, blocks: Collection[int]) -> None:
        self._unstack_for(blocks)
        for slot in blocks:
            self._slots.pop(slot, None)

    def save(self, block: int) -> Iterator[Any]:
        self._unstack_for([block])
        return map(copy.deepcopy, self._slots[block])

    def restore(self, block: int, saved: Iterable[Any]) -> None:
        self._unstack_for([block])
        self._slots[block] = list(saved)

    def locate(self, layout: Layout, blocks: Sequence[Blocks]) -> list[list[Any]]:
        """Each layer's caches: one for each sequence, or one for the batch."""
        slots = [slot for (slot,) in blocks]
        if len(slots) == 1 or not layout.decodes:
            self._unstack_for(slots)
            return self._by_layer(slots)
        if slots != self._batch:
            self._unstack_for(self._batch)
            self._batch, self._stacked = slots, list(map(_stack, self._by_layer(slots)))
        return [[stacked] for stacked in self._stacked]

    def show(self, layout: Layout, located: list[list[Any]]) -> list[Shown]:
        apart = layout.packed and not layout.decodes
        settle = caches.arrays_of if layout.decodes else _detach
        return [
            Shown(SequenceViews(layout, own) if apart else own[0], partial(_all, settle, own))
            for own in located
        ]

    def _by_layer(self, slots: list[int]) -> list[list[Any]]:
        return [list(own) for own in zip(*(self._slots[slot] for slot in slots), strict=True)]

    def _unstack_for(self, slots: Collection[int]) -> None:
        if not any(slot in slots for slot in self._batch):
            return
        for stacked, own in zip(self._stacked, self._by_layer(self._batch), strict=True):
            for row, cache in enumerate(own):
                cache.cache = [None if a is None else a[row : row + 1] for a in stacked.cache]
            stacked.cache = []
            mx.eval(_all(_detach, own))
        self._batch, self._stacked = [], []


def _stack(own: list[Any]) -> Any:
    stacked = caches.stack(own)
    for cache in own:
        cache.cache = [None] * len(cache.cache)
    mx.eval(caches.arrays_of(stacked))
    return stacked


def _detach(cache: Any) -> list[mx.array]:
    """Copy out state that is a slice of a chunk or a batch, which it would keep alive."""
    if isinstance(cache, stock.ArraysCache):
        cache.cache = [None if array is None else mx.contiguous(array) for array in cache.cache]
    elif isinstance(cache, stock.RotatingKVCache) and cache.keys is not None:
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
    return caches.arrays_of(cache)


def _all(arrays_of: Any, own: list[Any]) -> list[mx.array]:
    return [array for cache in own for array in arrays_of(cache)]
