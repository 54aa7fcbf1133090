"""The portable store for recurrent and opaque layers. A slot holds mlx-lm's own cache objects.

Sequences that decode together have their states in the lanes of one batched cache, the stack. A
sequence that leaves opens a gap, and one that joins fills it. The stack is rebuilt only when it has
too few lanes, or too many.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from launcher.engine.backends.portable.recurrent import PendingCalls, PendingTokens, VerifyingView
from launcher.engine.model import caches
from launcher.engine.model.backend import Blocks, LayerCache
from launcher.engine.model.cache_adapters import Batched, SequenceViews
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.mlx_lm_compat import ArraysCache, RotatingKVCache
from launcher.engine.model.selection import Partition, Selection


class _SlotMetadata(NamedTuple):
    caches: list[list[Any]]  # for each layer: a cache for each sequence, or just the stack
    lanes: Partition | None = None  # set unless the stack's lanes match the batch exactly
    pending: list[list[Any]] | None = None  # for each layer, if the pass can roll back


class SlotStore:
    """A `PaddedKVCachePool` whose blocks are slots: one sequence's whole state in each."""

    uses_kernels = False

    def __init__(self, layers: Sequence[LayerCacheSpec]) -> None:
        self.layer = layers[0]
        self._blanks = [layer.blank for layer in layers]
        self._allows_gaps = layers[0].takes_batches
        self._slots: dict[int, list[Any]] = {}  # each layer's cache; emptied while it is stacked
        self._lanes: list[int | None] = []  # the slot in each lane of the stack; None is a gap
        self._stack: list[Any] = []  # each layer's batched cache
        self._max_gaps = 0
        self._rolls_back = all(layer.recurrence or layer.can_defer for layer in layers)
        self._pending: dict[int, list[PendingTokens | PendingCalls]] = {}  # by slot, for each layer

    def allocate_padded(self, grown: Sequence[Blocks], num_spare_blocks: int) -> None:
        self._max_gaps = num_spare_blocks
        if self._lanes.count(None) > num_spare_blocks:
            self._withdraw(self._slots)
        for blocks in grown:
            self.allocate(blocks)

    def zero_padding(self) -> None:
        """Do nothing: no sequence reads a gap, and one that joins overwrites it."""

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
            self._pending.pop(slot, None)

    def commit(self, num_accepted: Mapping[int, int]) -> None:
        sure = [slot for slot, layers in self._pending.items() if not layers[0].num_draft_tokens]
        self._apply_pending([*num_accepted, *sure], num_accepted)

    def save(self, block: int) -> Iterator[Any]:
        self._apply_pending([block], {})
        for layer, cache in enumerate(map(copy.deepcopy, self._slots[block])):
            if block in self._lanes:
                _copy_out(self._stack[layer], {self._lanes.index(block): cache})
            yield cache

    def restore(self, block: int, saved: Iterable[Any]) -> None:
        self._slots[block] = list(saved)
        self._pending.pop(block, None)
        self._vacate([block])

    def build_metadata(
        self, forward_batch: ForwardBatch, block_tables: Sequence[Blocks]
    ) -> _SlotMetadata:
        """Stack the states of a decode batch. Any other pass gets each sequence's own caches."""
        slots = [slot for (slot,) in block_tables]
        self._apply_pending(slots, {})
        if forward_batch.verifies and self._rolls_back:
            self._withdraw(slots)
            return _SlotMetadata([], pending=self._begin_pending(forward_batch, slots))
        if len(slots) == 1 or not forward_batch.decodes:
            self._withdraw(slots)
            return _SlotMetadata(self._by_layer(slots))
        if slots != self._lanes:
            self._arrange_stack(slots)
        stack = [[stacked] for stacked in self._stack]
        if slots == self._lanes:
            return _SlotMetadata(stack)
        rows = [None if slot is None else slots.index(slot) for slot in self._lanes]
        return _SlotMetadata(stack, Partition([Selection(rows, len(slots))]))

    def layer_caches(
        self, forward_batch: ForwardBatch, metadata: _SlotMetadata
    ) -> list[LayerCache]:
        if metadata.pending:
            views = (self._verifying_view(forward_batch, seqs) for seqs in metadata.pending)
            return [LayerCache(view) for view in views]

        def model_cache(layer_caches: list[Any]) -> Any:
            if lanes := metadata.lanes:
                return SequenceViews(
                    forward_batch, layer_caches, Batched(lanes, layer_caches, lanes)
                )
            return (
                SequenceViews(forward_batch, layer_caches)
                if forward_batch.packed and not forward_batch.decodes
                else layer_caches[0]
            )

        pending_state = caches.arrays_of if forward_batch.decodes else _detach
        return [
            LayerCache(
                model_cache(layer_caches), partial(_arrays_of_all, pending_state, layer_caches)
            )
            for layer_caches in metadata.caches
        ]

    def _verifying_view(self, forward_batch: ForwardBatch, seqs: list[Any]) -> Any:
        """Return one layer's cache for a pass with draft tokens, which fills in its records."""
        if self.layer.recurrence:
            return VerifyingView(forward_batch, self.layer.recurrence, seqs)
        repeats = [seq.repeats for seq in seqs]
        return SequenceViews(forward_batch, [seq.cache for seq in seqs], repeats=repeats)

    def _begin_pending(self, forward_batch: ForwardBatch, slots: list[int]) -> list[list[Any]]:
        """Return, for each layer, an empty record of each sequence's tokens in this pass."""
        record = PendingTokens if self.layer.recurrence else PendingCalls
        seqs = zip(slots, forward_batch.query_lens, forward_batch.num_draft_tokens, strict=True)
        for slot, num_tokens, num_draft_tokens in seqs:
            self._pending[slot] = [
                record(cache, num_tokens, num_draft_tokens) for cache in self._slots[slot]
            ]
        return [list(seqs) for seqs in zip(*(self._pending[slot] for slot in slots), strict=True)]

    def _apply_pending(self, slots: Iterable[int], num_accepted: Mapping[int, int]) -> None:
        """Bring these slots' caches up to date, and free what their last pass has saved."""
        states = []
        for slot in slots:
            for pending in self._pending.pop(slot, ()):
                pending.commit(num_accepted.get(slot))
                states += _detach(pending.cache)
        if states:
            mx.eval(states)

    def _by_layer(self, slots: list[int]) -> list[list[Any]]:
        """Return, for each layer, the caches of these slots."""
        return [
            list(layer_caches)
            for layer_caches in zip(*(self._slots[slot] for slot in slots), strict=True)
        ]

    def _arrange_stack(self, slots: list[int]) -> None:
        """Put these slots in the stack and take all others out, since a step writes every lane."""
        num_gaps = len(self._lanes) - len(slots)
        joining = [slot for slot in slots if slot not in self._lanes]
        half = len(slots) // 2
        keeps_stack = (
            self._allows_gaps
            and len(joining) <= half
            and 0 <= num_gaps <= min(half, self._max_gaps)
        )
        if not keeps_stack:
            self._withdraw(self._slots)
            self._lanes = [*slots]
            self._stack = list(map(_stacked, self._by_layer(slots)))
            return
        self._unstack({*self._lanes} - {*slots}, drops_stack=False)
        self._lanes = [slot if slot in slots else None for slot in self._lanes]
        for slot in joining:
            lane = self._lanes.index(None)
            self._lanes[lane] = slot
            for stacked, cache in zip(self._stack, self._slots[slot], strict=True):
                _copy_in(stacked, lane, cache)

    def _withdraw(self, slots: Collection[int]) -> None:
        """Take these slots out of the stack, or all slots if too many gaps would remain."""
        leaving = {slot for slot in self._lanes if slot in slots}
        num_gaps = len(leaving) + self._lanes.count(None)
        drops_stack = bool(leaving) and num_gaps > min(self._max_gaps, len(self._lanes) // 2)
        if drops_stack:
            leaving = {*self._lanes}
        self._unstack(leaving, drops_stack)
        self._vacate(leaving)

    def _unstack(self, slots: Collection[int | None], drops_stack: bool) -> None:
        """Copy these slots' states out of the stack. `drops_stack` frees it layer by layer."""
        lanes = {
            lane: slot
            for lane, slot in enumerate(self._lanes)
            if slot in slots and slot is not None
        }
        for layer, stacked in enumerate(self._stack if lanes else ()):
            _copy_out(stacked, {lane: self._slots[slot][layer] for lane, slot in lanes.items()})
            if drops_stack:
                stacked.cache = []

    def _vacate(self, slots: Collection[int | None]) -> None:
        """Turn these slots' lanes into gaps without copying, and drop an empty stack."""
        self._lanes = [None if slot in slots else slot for slot in self._lanes]
        if self._lanes.count(None) == len(self._lanes):
            self._lanes = []
            self._stack = []


def _stacked(layer_caches: list[Any]) -> Any:
    """Move one layer's states into a new batched cache."""
    stacked = caches.stack(layer_caches)
    for cache in layer_caches:
        cache.cache = [None] * len(cache.cache)
    mx.eval(caches.arrays_of(stacked))
    return stacked


def _copy_in(stacked: Any, lane: int, cache: Any) -> None:
    """Move one sequence's state into a lane of a batched cache."""
    for stacked_state, state in zip(stacked.cache, cache.cache, strict=True):
        if stacked_state is not None:
            stacked_state[lane : lane + 1] = 0 if state is None else state
    cache.cache = [None] * len(cache.cache)
    mx.eval(caches.arrays_of(stacked))


def _copy_out(stacked: Any, lanes: dict[int, Any]) -> None:
    """Copy lanes of a batched cache into the caches that `lanes` gives for them."""
    for lane, cache in lanes.items():
        cache.cache = [None if array is None else array[lane : lane + 1] for array in stacked.cache]
    mx.eval(_arrays_of_all(_detach, list(lanes.values())))


def _detach(cache: Any) -> list[mx.array]:
    """Copy any state that is a slice, which would keep a whole chunk or batch alive."""
    if isinstance(cache, ArraysCache):
        cache.cache = [None if array is None else mx.contiguous(array) for array in cache.cache]
    elif isinstance(cache, RotatingKVCache) and cache.keys is not None:
        cache.keys = mx.contiguous(cache.keys)
        cache.values = mx.contiguous(cache.values)
    return caches.arrays_of(cache)


def _arrays_of_all(arrays_of: Any, layer_caches: list[Any]) -> list[mx.array]:
    return [array for cache in layer_caches for array in arrays_of(cache)]
