"""The arrays behind a slab layout, and the moves from one layout to another.

A move copies one layer at a time, which bounds its memory, and a few layers in each step, which
bounds its time. Until it is done, the first layers have the new layout and the rest the old.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import count, groupby
from typing import Any, NamedTuple

import mlx.core as mx

from launcher.engine.backends.portable.slab_allocator import SlabAllocator
from launcher.engine.backends.portable.slab_compaction import Move, SeqPages, SlabCompactor
from launcher.engine.backends.portable.slab_layout import Slab, SlabLayout, Span
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.memory.model_spec import PAGE_TOKENS

_MOVE_STEPS = 8  # a move is spread over this many steps

Lanes = set[tuple[Slab, int]]


class LayerGroup(NamedTuple):
    """Layers that have the same slab layout."""

    layers: range
    slab_layout: SlabLayout


class Slabs:
    """Holds each layer's slab arrays, and keeps them in step with the layout."""

    def __init__(self, layer: LayerCacheSpec, num_layers: int) -> None:
        self.arrays: list[dict[Slab, list[mx.array]]] = [{} for _ in range(num_layers)]
        self._layer = layer
        self._epochs = count()
        self._spare_pages = 0
        self._current = SlabLayout(num_layers)
        self._move: Move | None = None
        self._num_moved_layers = 0
        self._planned_for: Sequence[SeqPages] | None = (
            None  # the batch that `_planned` was chosen for
        )
        self._planned: Move | None = None
        self._lost = 0.0  # the cost of fragmentation since the last move
        self._in_use: set[Slab] = set()

    @property
    def layer_groups(self) -> list[LayerGroup]:
        """The layers by layout: two groups during a move, and otherwise one."""
        rest = LayerGroup(range(self._num_moved_layers, len(self.arrays)), self._current)
        return (
            [LayerGroup(range(self._num_moved_layers), self._move.target), rest]
            if self._move
            else [rest]
        )

    def read(self, layer: int, span: Span) -> list[mx.array]:
        return [part[_index(span)] for part in self.arrays[layer][span.slab]]

    def write(self, layer: int, span: Span, parts: Iterable[mx.array]) -> None:
        for array, new in zip(self.arrays[layer][span.slab], parts, strict=True):
            # When a whole array is assigned, MLX keeps the value itself. If that value is a slice,
            # it would keep its source alive.
            array[_index(span)] = mx.contiguous(new) if new.shape == array.shape else new

    def limit_padding(self, spare_pages: int) -> None:
        """Set the padding allowance. Free any excess now, first from slabs that are not in use."""
        if spare_pages != self._spare_pages:
            self._spare_pages = spare_pages
            self._planned_for = None
        if move := self._move:
            overhead = max(group.slab_layout.overhead for group in self.layer_groups)
            if overhead > spare_pages or self._empty_pages + move.scratch_pages > spare_pages:
                self._advance(len(self.arrays))
        while self._current.overhead > spare_pages:
            new_layout = self._current.copy()
            slab = new_layout.most_wasteful(self._in_use) or new_layout.most_wasteful(())
            assert slab
            new_layout.set_apart(slab, list(new_layout.slabs[slab]), next(self._epochs))
            self._move = Move(new_layout, 0, 0, 0)
            self._advance(len(self.arrays))

    def allocate(self, block_tables: Sequence[Sequence[int]]) -> None:
        """Place the new pages of these block tables, and create their arrays."""
        if all(
            page in self._current.places or page == NULL_BLOCK
            for block_table in block_tables
            for page in block_table
        ):
            return
        spare_pages = self._spare_pages - (self._move.scratch_pages if self._move else 0)
        epoch = next(self._epochs)
        self._planned_for = None
        for layers, slab_layout in self.layer_groups:
            before = _lanes_of(slab_layout)
            wraps = bool(self._layer.pool.window)
            SlabAllocator(slab_layout, spare_pages, epoch, self._in_use, wraps).place(block_tables)
            new_lanes = _lanes_of(slab_layout) - before
            for layer in layers:
                self._open_lanes(layer, new_lanes)
            mx.eval([self.arrays[layer][slab] for layer in layers for slab, _ in new_lanes])

    def free(self, pages: Collection[int]) -> None:
        """Remove pages, and drop the slabs that become empty."""
        self._planned_for = None
        self._planned = None
        for layers, slab_layout in self.layer_groups:
            slab_layout.remove(pages)
            for layer in layers:
                self._drop_unused(layer, slab_layout)

    def zero_padding(self) -> None:
        """Zero the empty places of the lanes in use. Any other lane is zeroed when it is opened."""
        for layers, slab_layout in self.layer_groups:
            spans = [
                Span(slab, lane, number * PAGE_TOKENS, (number + 1) * PAGE_TOKENS)
                for slab, lane in _lanes_of(slab_layout)
                for number in range(slab.pages)
                if number not in slab_layout.lane(slab, lane)
            ]
            for layer in layers:
                for span in spans:
                    for part in self.arrays[layer][span.slab]:
                        part[_index(span)] = 0
                mx.eval(self.arrays[layer])

    def compact(self, seqs: Sequence[SeqPages]) -> None:
        """Plan, start or continue a move. Call this in each step, with the decoding sequences."""
        if not self._move:
            if seqs != self._planned_for:
                epoch = next(self._epochs)
                compactor = SlabCompactor(
                    self._current, seqs, self._layer.pool, self._spare_pages, epoch
                )
                self._planned = compactor.best_move()
                self._planned_for = seqs
            self._lost += self._planned.gain if self._planned else 0
            if self._planned and self._lost >= self._planned.copied_pages:
                self._move = self._planned
                self._lost = 0
        if self._move:
            self._advance(-(-len(self.arrays) // _MOVE_STEPS))
        self._in_use = {
            group.slab_layout.places[seq.block_table[-1]].slab
            for group in self.layer_groups
            for seq in seqs
        }

    @property
    def _empty_pages(self) -> int:
        return max(group.slab_layout.empty_pages for group in self.layer_groups)

    def _advance(self, num_layers: int) -> None:
        """Copy the next `num_layers` layers to the move's layout, and finish it after the last."""
        assert self._move
        current = self._current
        new_layout = self._move.target
        copies = _differences(current, new_layout)
        kept = {
            place[:2] for page, place in new_layout.places.items() if place == current.places[page]
        }
        new_lanes = _lanes_of(new_layout) - kept
        written = {target.slab for _, target in copies}
        for layer in range(
            self._num_moved_layers, min(self._num_moved_layers + num_layers, len(self.arrays))
        ):
            pieces = [self.read(layer, source) for source, _ in copies]
            for index, (source, _) in enumerate(copies):
                if source.slab in written:  # a live slice would stop MLX from writing in place
                    pieces[index] = list(map(mx.contiguous, pieces[index]))
            mx.eval(pieces)
            self._open_lanes(layer, new_lanes)
            for _, target in copies:
                self.write(layer, target, pieces.pop(0))
            self._drop_unused(layer, new_layout)
            mx.eval(self.arrays[layer])
            self._num_moved_layers += 1
        if self._num_moved_layers == len(self.arrays):
            self._current = new_layout
            self._move = None
            self._num_moved_layers = 0
        self._planned_for = None
        self._planned = None

    def _open_lanes(self, layer: int, lanes: Lanes) -> None:
        """Zero these lanes of one layer, creating their slabs if needed.

        A mask would not hide a NaN that an earlier sequence has left in a lane.
        """
        layer_arrays = self.arrays[layer]
        for slab, lane in lanes:
            for part in layer_arrays.get(slab, ()):
                part[lane : lane + 1] = 0
        for slab in {slab for slab, _ in lanes} - layer_arrays.keys():
            tokens = slab.pages * PAGE_TOKENS
            layer_arrays[slab] = [
                mx.zeros((slab.lanes, num_heads, tokens, size), dtype)
                for num_heads, size, dtype in self._layer.parts
            ]

    def _drop_unused(self, layer: int, slab_layout: SlabLayout) -> None:
        for slab in self.arrays[layer].keys() - slab_layout.slabs.keys():
            del self.arrays[layer][slab]


def _index(span: Span) -> tuple[slice, ...]:
    return slice(span.lane, span.lane + 1), slice(None), slice(span.start, span.stop)


def _lanes_of(slab_layout: SlabLayout) -> Lanes:
    return {(slab, lane) for slab, lanes in slab_layout.slabs.items() for lane in lanes}


def _differences(current: SlabLayout, new_layout: SlabLayout) -> list[tuple[Span, Span]]:
    """Return the source and target spans of the copies that turn one layout into the other."""

    def stretch(item: tuple[int, Any]) -> object:
        index, (source, target) = item
        return source[:2], target[:2], source.number - index, target.number - index

    pairs = sorted(
        (current.places[page], place)
        for page, place in new_layout.places.items()
        if place != current.places[page]
    )
    copies = []
    for _, group in groupby(enumerate(pairs), stretch):
        (_, places), *rest = group
        source, target = (
            Span(slab, lane, number * PAGE_TOKENS, (number + 1 + len(rest)) * PAGE_TOKENS)
            for slab, lane, number in places
        )
        copies.append((source, target))
    return copies
