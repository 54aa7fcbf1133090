"""The arrays behind an arrangement, and moving from one arrangement to another.

A move takes a layer at a time, which bounds its memory, and a few layers in each step, which bounds
its time. Until it is done, some layers have the new arrangement and the rest the old.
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

_MOVE_STEPS = 8

Lanes = set[tuple[Slab, int]]


class LayerGroup(NamedTuple):
    """Layers that are arranged alike."""

    layers: range
    arrangement: SlabLayout


class Slabs:
    def __init__(self, layer: LayerCacheSpec, layers: int) -> None:
        self.arrays: list[dict[Slab, list[mx.array]]] = [{} for _ in range(layers)]
        self._layer, self._epochs, self._spare_pages = layer, count(), 0
        self._now = SlabLayout(layers)
        self._move: Move | None = None
        self._moved = 0  # layers
        self._rows: Sequence[SeqPages] | None = None  # for which the next is the best move
        self._planned: Move | None = None
        self._lost = 0.0  # for want of a move, since the last
        self._in_use: set[Slab] = set()

    @property
    def stages(self) -> list[LayerGroup]:
        rest = LayerGroup(range(self._moved, len(self.arrays)), self._now)
        return [LayerGroup(range(self._moved), self._move.to), rest] if self._move else [rest]

    def read(self, layer: int, span: Span) -> list[mx.array]:
        return [part[_index(span)] for part in self.arrays[layer][span.slab]]

    def write(self, layer: int, span: Span, parts: Iterable[mx.array]) -> None:
        for held, new in zip(self.arrays[layer][span.slab], parts, strict=True):
            # For a whole array MLX keeps the value itself, and a slice would keep its source alive.
            held[_index(span)] = mx.contiguous(new) if new.shape == held.shape else new

    def allow(self, spare_pages: int) -> None:
        """Padding beyond the allowance goes at once, first where no row decodes."""
        if spare_pages != self._spare_pages:
            self._spare_pages, self._rows = spare_pages, None
        if move := self._move:
            most = max(stage.arrangement.overhead for stage in self.stages)
            if most > spare_pages or self._empty_pages + move.scratch_pages > spare_pages:
                self._advance(len(self.arrays))
        while self._now.overhead > spare_pages:
            to = self._now.copy()
            slab = to.most_wasteful(self._in_use) or to.most_wasteful(())
            assert slab
            to.set_apart(slab, list(to.slabs[slab]), next(self._epochs))
            self._move = Move(to, 0, 0, 0)
            self._advance(len(self.arrays))

    def allocate(self, tables: Sequence[Sequence[int]]) -> None:
        if all(
            page in self._now.places or page == NULL_BLOCK for table in tables for page in table
        ):
            return
        spare = self._spare_pages - (self._move.scratch_pages if self._move else 0)
        epoch, self._rows = next(self._epochs), None
        for layers, arrangement in self.stages:
            before = _lanes_of(arrangement)
            wraps = bool(self._layer.pool.window)
            SlabAllocator(arrangement, spare, epoch, self._in_use, wraps).place(tables)
            taken = _lanes_of(arrangement) - before
            for layer in layers:
                self._open(layer, taken)
            mx.eval([self.arrays[layer][slab] for layer in layers for slab, _ in taken])

    def free(self, pages: Collection[int]) -> None:
        self._rows = self._planned = None
        for layers, arrangement in self.stages:
            arrangement.remove(pages)
            for layer in layers:
                self._drop_unused(layer, arrangement)

    def regroup(self, rows: Sequence[SeqPages]) -> None:
        """Called in each step, with the rows that decode."""
        if not self._move:
            if rows != self._rows:
                options = self._layer.pool, self._spare_pages, next(self._epochs)
                self._rows, self._planned = (
                    rows,
                    SlabCompactor(self._now, rows, *options).best_move(),
                )
            self._lost += self._planned.gain if self._planned else 0
            if self._planned and self._lost >= self._planned.copied_pages:
                self._move, self._lost = self._planned, 0
        if self._move:
            self._advance(-(-len(self.arrays) // _MOVE_STEPS))
        self._in_use = {s.arrangement.places[r.table[-1]].slab for s in self.stages for r in rows}

    @property
    def _empty_pages(self) -> int:
        return max(stage.arrangement.empty_pages for stage in self.stages)

    def _advance(self, layers: int) -> None:
        assert self._move
        now, to = self._now, self._move.to
        copies = _differences(now, to)
        kept = {place[:2] for page, place in to.places.items() if place == now.places[page]}
        taken, written = _lanes_of(to) - kept, {target.slab for _, target in copies}
        for layer in range(self._moved, min(self._moved + layers, len(self.arrays))):
            pieces = [self.read(layer, source) for source, _ in copies]
            for n, (source, _) in enumerate(copies):
                if source.slab in written:  # it is written in place only if no slice of it lives
                    pieces[n] = list(map(mx.contiguous, pieces[n]))
            mx.eval(pieces)
            self._open(layer, taken)
            for _, target in copies:
                self.write(layer, target, pieces.pop(0))
            self._drop_unused(layer, to)
            mx.eval(self.arrays[layer])
            self._moved += 1
        if self._moved == len(self.arrays):
            self._now, self._move, self._moved = to, None, 0
        self._rows = self._planned = None

    def _open(self, layer: int, lanes: Lanes) -> None:
        """A lane starts blank, since a mask does not hide a NaN that another row has left."""
        held = self.arrays[layer]
        for slab, lane in lanes:
            for part in held.get(slab, ()):
                part[lane : lane + 1] = 0
        for slab in {slab for slab, _ in lanes} - held.keys():
            tokens = slab.pages * PAGE_TOKENS
            held[slab] = [mx.zeros((slab.lanes, n, tokens, s), t) for n, s, t in self._layer.parts]

    def _drop_unused(self, layer: int, arrangement: SlabLayout) -> None:
        for slab in self.arrays[layer].keys() - arrangement.slabs.keys():
            del self.arrays[layer][slab]


def _index(span: Span) -> tuple[slice, ...]:
    return slice(span.lane, span.lane + 1), slice(None), slice(span.start, span.stop)


def _lanes_of(arrangement: SlabLayout) -> Lanes:
    return {(slab, lane) for slab, lanes in arrangement.slabs.items() for lane in lanes}


def _differences(now: SlabLayout, to: SlabLayout) -> list[tuple[Span, Span]]:
    """What must be copied, and where to."""

    def stretch(item: tuple[int, Any]) -> object:
        index, (source, target) = item
        return source[:2], target[:2], source.number - index, target.number - index

    pairs = sorted((now.places[p], at) for p, at in to.places.items() if at != now.places[p])
    copies = []
    for _, group in groupby(enumerate(pairs), stretch):
        (_, places), *rest = group
        source, target = (
            Span(slab, lane, number * PAGE_TOKENS, (number + 1 + len(rest)) * PAGE_TOKENS)
            for slab, lane, number in places
        )
        copies.append((source, target))
    return copies
