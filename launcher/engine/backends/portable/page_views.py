"""Attention over slabs: a decode step batch by batch, and any other pass row by row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx

from launcher.engine.backends.portable import attention
from launcher.engine.backends.portable.arrangement import Arrangement, Slab, Span
from launcher.engine.backends.portable.batches import Batch, Writes, batches_of
from launcher.engine.backends.portable.slabs import Slabs
from launcher.engine.model.backend import Blocks
from launcher.engine.model.layers import Layer
from launcher.engine.model.layout import Layout
from launcher.engine.model.selection import Partition, Selection
from launcher.engine.model.views import AttentionView, Causal


@dataclass(eq=False)
class Located:
    """Where a pass reads and writes, the same in every layer that has this arrangement."""

    layer: Layer
    layout: Layout
    tables: Sequence[Blocks]
    arrangement: Arrangement
    _batches: dict[int | None, tuple[list[Batch], Partition]] = field(default_factory=dict)
    _masks: dict[int | None, list[Any]] = field(default_factory=dict)

    @cached_property
    def writes(self) -> list[list[Span]]:
        return [self.arrangement.spans(own, range(at, at + n)) for own, at, n in self._rows()]

    @cached_property
    def reads(self) -> list[list[Span]]:
        return self._reads(None)

    @cached_property
    def writes_by_slab(self) -> list[tuple[Selection, Writes]]:
        slabs: dict[Slab, dict[int, Span]] = {}
        for row, (span,) in enumerate(self.writes):
            slabs.setdefault(span.slab, {})[row] = span
        return [
            (Selection(list(rows), len(self.tables)), Writes(slab, list(rows.values())))
            for slab, rows in slabs.items()
        ]

    def batches(self, window: int | None) -> tuple[list[Batch], Partition]:
        if window not in self._batches:
            batches = batches_of(self._reads(window))
            self._batches[window] = batches, Partition([batch.rows for batch in batches])
        return self._batches[window]

    def masks(self, window: int | None) -> list[Any]:
        if window not in self._masks:
            pool = self.layer.pool
            self._masks[window] = [attention.make_mask(pool, *r[1:], window) for r in self._rows()]
        return self._masks[window]

    def _rows(self) -> Iterator[tuple[Blocks, int, int]]:
        return zip(self.tables, self.layout.pasts, self.layout.counts, strict=True)

    def _reads(self, window: int | None) -> list[list[Span]]:
        pool, spans = self.layer.pool, self.arrangement.spans
        return [
            [s for each in attention.visible_ranges(pool, at, n, window) for s in spans(own, each)]
            for own, at, n in self._rows()
        ]


class _PagesView(AttentionView):
    def __init__(self, slabs: Slabs, index: int, located: Located) -> None:
        self.layout, self._slabs, self._index, self._located = located.layout, slabs, index, located
        self._quantization = located.layer.quantization

    def _parts(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        if not self._quantization:
            return [keys, values]
        return [part for x in (keys, values) for part in mx.quantize(x, *self._quantization)]

    def _read(self, spans: Sequence[Span]) -> list[list[mx.array]]:
        return [self._slabs.read(self._index, span) for span in spans]


class DecodeView(_PagesView):
    def write(self, keys: mx.array, values: mx.array) -> None:
        parts, held = self._parts(keys, values), self._slabs.arrays[self._index]
        for rows, writes in self._located.writes_by_slab:
            writes.apply(held[writes.slab], list(map(rows.take, parts)))

    def attend(
        self, written: None, q: mx.array, scale: float, mask: Causal | None, sinks: mx.array | None
    ) -> mx.array:
        batches, partition = self._located.batches(mask.window if mask else None)
        held, outputs = self._slabs.arrays[self._index], []
        for batch in batches:
            pieces = [*self._read(batch.prefix), batch.read(held[batch.slab])]
            options = scale, batch.mask, sinks, self._quantization
            outputs.append(attention.attend(batch.rows.take(q), pieces, *options))
        return partition.join(outputs)


class PromptView(_PagesView):
    def write(self, keys: mx.array, values: mx.array) -> None:
        """Every row writes before any reads, or MLX could not update a shared slab in place."""
        parts = map(self.layout.split, self._parts(keys, values))
        for spans, *own in zip(self._located.writes, *parts, strict=True):
            write_row(self._slabs, self._index, spans, own)

    def attend(
        self, written: None, q: mx.array, scale: float, mask: Causal | None, sinks: mx.array | None
    ) -> mx.array:
        masks = self._located.masks(mask.window if mask else None)
        rows = zip(self.layout.split(q), self._located.reads, masks, strict=True)
        return self.layout.join(
            [
                attention.attend(queries, self._read(spans), scale, own, sinks, self._quantization)
                for queries, spans, own in rows
            ]
        )


def write_row(slabs: Slabs, layer: int, spans: Sequence[Span], parts: Sequence[mx.array]) -> None:
    done = 0
    for span in spans:
        count = span.stop - span.start
        own = parts if len(spans) == 1 else [part[:, :, done : done + count] for part in parts]
        slabs.write(layer, span, own)
        done += count
