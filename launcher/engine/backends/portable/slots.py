"""The portable store for recurrent and opaque layers. A slot holds mlx-lm's own cache objects.

Rows that decode together have their state in the lanes of one stack. A row that leaves opens a gap,
and one that joins fills it. The stack is made anew only when it has too few lanes, or too many.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from launcher.engine.model import caches
from launcher.engine.model.backend import Blocks, LayerCache
from launcher.engine.model.cache_adapters import Batched, SequenceViews
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.mlx_lm_compat import ArraysCache, RotatingKVCache
from launcher.engine.model.selection import Partition, Selection


class _SlotMetadata(NamedTuple):
    caches: list[list[Any]]  # each layer's: one for each sequence, or the stack
    lanes: Partition | None = None  # unless the stack has just the pass's rows, in its order


class SlotStore:
    uses_kernels = False

    def __init__(self, layers: Sequence[LayerCacheSpec]) -> None:
        self.layer = layers[0]
        self._blanks, self._takes_gaps = [layer.blank for layer in layers], layers[0].takes_batches
        self._slots: dict[int, list[Any]] = {}  # empty while a slot is in the stack
        self._lanes: list[int | None] = []
        self._stack: list[Any] = []
        self._spare = 0

    def allocate_padded(self, grown: Sequence[Blocks], spare: int) -> None:
        self._spare = spare
        if self._lanes.count(None) > spare:
            self._withdraw(self._slots)
        for blocks in grown:
            self.allocate(blocks)

    def lane_of(self, blocks: Blocks) -> tuple[int, ...]:
        return (self._lanes.index(blocks[0]) if blocks[0] in self._lanes else len(self._lanes),)

    def allocate(self, blocks: Blocks) -> None:
        for slot in blocks:
            if slot not in self._slots:
                self._slots[slot] = copy.deepcopy(self._blanks)

    def free(self, blocks: Collection[int]) -> None:
        self._vacate(blocks)
        for slot in blocks:
            self._slots.pop(slot, None)

    def save(self, block: int) -> Iterator[Any]:
        for layer, cache in enumerate(map(copy.deepcopy, self._slots[block])):
            if block in self._lanes:
                _copy_out(self._stack[layer], {self._lanes.index(block): cache})
            yield cache

    def restore(self, block: int, saved: Iterable[Any]) -> None:
        self._slots[block] = list(saved)
        self._vacate([block])

    def build_metadata(self, layout: ForwardBatch, blocks: Sequence[Blocks]) -> _SlotMetadata:
        slots = [slot for (slot,) in blocks]
        if len(slots) == 1 or not layout.decodes:
            self._withdraw(slots)
            return _SlotMetadata(self._by_layer(slots))
        if slots != self._lanes:
            self._seat(slots)
        stack = [[stacked] for stacked in self._stack]
        if slots == self._lanes:
            return _SlotMetadata(stack)
        rows = [None if slot is None else slots.index(slot) for slot in self._lanes]
        return _SlotMetadata(stack, Partition([Selection(rows, len(slots))]))

    def layer_caches(self, layout: ForwardBatch, located: _SlotMetadata) -> list[LayerCache]:
        def given(own: list[Any]) -> Any:
            if lanes := located.lanes:
                return SequenceViews(layout, own, Batched(lanes, own, lanes))
            return SequenceViews(layout, own) if layout.packed and not layout.decodes else own[0]

        settle = caches.arrays_of if layout.decodes else _detach
        return [LayerCache(given(own), partial(_all, settle, own)) for own in located.caches]

    def _by_layer(self, slots: list[int]) -> list[list[Any]]:
        return [list(own) for own in zip(*(self._slots[slot] for slot in slots), strict=True)]

    def _seat(self, slots: list[int]) -> None:
        """Leave these slots in the stack, and no others, since a step writes to every lane."""
        gaps, new = len(self._lanes) - len(slots), [s for s in slots if s not in self._lanes]
        few = len(slots) // 2
        if not (self._takes_gaps and len(new) <= few and 0 <= gaps <= min(few, self._spare)):
            self._withdraw(self._slots)
            self._lanes, self._stack = [*slots], list(map(_stacked, self._by_layer(slots)))
            return
        self._unstack({*self._lanes} - {*slots}, whole=False)
        self._lanes = [slot if slot in slots else None for slot in self._lanes]
        for slot in new:
            self._lanes[lane := self._lanes.index(None)] = slot
            for stacked, cache in zip(self._stack, self._slots[slot], strict=True):
                _copy_in(stacked, lane, cache)

    def _withdraw(self, slots: Collection[int]) -> None:
        leaving = {slot for slot in self._lanes if slot in slots}
        gaps = len(leaving) + self._lanes.count(None)
        if whole := bool(leaving) and gaps > min(self._spare, len(self._lanes) // 2):
            leaving = {*self._lanes}
        self._unstack(leaving, whole)
        self._vacate(leaving)

    def _unstack(self, slots: Collection[int | None], whole: bool) -> None:
        """A stack that goes as a `whole` is freed layer by layer."""
        lanes = {
            n: slot for n, slot in enumerate(self._lanes) if slot in slots and slot is not None
        }
        for layer, stacked in enumerate(self._stack if lanes else ()):
            _copy_out(stacked, {lane: self._slots[slot][layer] for lane, slot in lanes.items()})
            if whole:
                stacked.cache = []

    def _vacate(self, slots: Collection[int | None]) -> None:
        self._lanes = [None if slot in slots else slot for slot in self._lanes]
        if self._lanes.count(None) == len(self._lanes):
            self._lanes, self._stack = [], []


def _stacked(own: list[Any]) -> Any:
    stacked = caches.stack(own)
    for cache in own:
        cache.cache = [None] * len(cache.cache)
    mx.eval(caches.arrays_of(stacked))
    return stacked


def _copy_in(stacked: Any, lane: int, cache: Any) -> None:
    for held, own in zip(stacked.cache, cache.cache, strict=True):
        if held is not None:
            held[lane : lane + 1] = 0 if own is None else own
    cache.cache = [None] * len(cache.cache)
    mx.eval(caches.arrays_of(stacked))


def _copy_out(stacked: Any, lanes: dict[int, Any]) -> None:
    for lane, cache in lanes.items():
        cache.cache = [None if a is None else a[lane : lane + 1] for a in stacked.cache]
    mx.eval(_all(_detach, list(lanes.values())))


def _detach(cache: Any) -> list[mx.array]:
    """Copy out state that is a slice of a chunk or a batch, which it would keep alive."""
    if isinstance(cache, ArraysCache):
        cache.cache = [None if array is None else mx.contiguous(array) for array in cache.cache]
    elif isinstance(cache, RotatingKVCache) and cache.keys is not None:
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
    return caches.arrays_of(cache)


def _all(arrays_of: Any, own: list[Any]) -> list[mx.array]:
    return [array for cache in own for array in arrays_of(cache)]
