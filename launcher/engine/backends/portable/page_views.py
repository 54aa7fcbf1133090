"""Attention over slabs: rows with one new token in batches, and longer ones each by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import mlx.core as mx

from launcher.engine.backends.portable import attention
from launcher.engine.backends.portable.batches import AttentionBatch, SlabWrites, batches_of
from launcher.engine.backends.portable.slab_layout import Slab, SlabLayout, Span
from launcher.engine.backends.portable.slabs import Slabs
from launcher.engine.model.backend import Blocks
from launcher.engine.model.cache_adapters import AttentionView, CausalMaskSpec
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.selection import Partition, Selection


@dataclass(eq=False)
class AttentionMetadata:
    """Where a pass reads and writes, the same in every layer that has this arrangement."""

    layer: LayerCacheSpec
    layout: ForwardBatch
    tables: Sequence[Blocks]
    arrangement: SlabLayout
    _batches: dict[int | None, tuple[list[AttentionBatch], Partition]] = field(default_factory=dict)
    _masks: dict[tuple[int, int | None], Any] = field(default_factory=dict)

    @cached_property
    def writes(self) -> list[list[Span]]:
        return [self.arrangement.spans(own, range(at, at + n)) for own, at, n in self._rows()]

    @cached_property
    def reads(self) -> list[list[Span]]:
        return self._reads(None)

    @cached_property
    def longer(self) -> dict[int, Selection]:
        """The rows that have several tokens, and where those are in the pass."""
        starts = self.layout.query_start_loc if self.layout.packed else [0, 1]
        rows = [row for row, count in enumerate(self.layout.query_lens) if count > 1]
        return {row: Selection(range(*starts[row : row + 2]), starts[-1]) for row in rows}

    @cached_property
    def writes_by_slab(self) -> list[tuple[Selection, SlabWrites]]:
        """Of the other rows."""
        slabs: dict[Slab, dict[int, Span]] = {}
        for token, (span,) in self._by_token(self.writes).items():
            slabs.setdefault(span.slab, {})[token] = span
        return [
            (
                Selection(list(own), self.layout.query_start_loc[-1]),
                SlabWrites(slab, list(own.values())),
            )
            for slab, own in slabs.items()
        ]

    def batches(self, window: int | None) -> tuple[list[AttentionBatch], Partition]:
        """The partition has the longer rows after them."""
        if window not in self._batches:
            reads = self._by_token(self._reads(window) if window else self.reads)
            batches = batches_of(reads, self.layout.query_start_loc[-1])
            partition = Partition([*(batch.rows for batch in batches), *self.longer.values()])
            self._batches[window] = batches, partition
        return self._batches[window]

    def mask(self, row: int, window: int | None) -> Any:
        if (row, window) not in self._masks:
            past, count = self.layout.context_lens[row], self.layout.query_lens[row]
            self._masks[row, window] = attention.make_mask(self.layer.pool, past, count, window)
        return self._masks[row, window]

    def _by_token(self, spans: list[list[Span]]) -> dict[int, list[Span]]:
        starts = self.layout.query_start_loc
        return {starts[row]: own for row, own in enumerate(spans) if row not in self.longer}

    def _rows(self) -> Iterator[tuple[Blocks, int, int]]:
        return zip(self.tables, self.layout.context_lens, self.layout.query_lens, strict=True)

    def _reads(self, window: int | None) -> list[list[Span]]:
        pool, spans = self.layer.pool, self.arrangement.spans
        return [
            [s for each in attention.visible_ranges(pool, at, n, window) for s in spans(own, each)]
            for own, at, n in self._rows()
        ]


class PagesView(AttentionView):
    def __init__(self, slabs: Slabs, index: int, located: AttentionMetadata) -> None:
        self.layout, self._slabs, self._index, self._located = located.layout, slabs, index, located
        self._quantization = located.layer.quantization

    def write(self, keys: mx.array, values: mx.array) -> None:
        """Every row writes before any reads, or MLX could not update a shared slab in place."""
        parts, located = [keys, values], self._located
        if self._quantization:
            parts = [part for x in parts for part in mx.quantize(x, *self._quantization)]
        for rows, writes in located.writes_by_slab:
            writes.apply(self._slabs.arrays[self._index][writes.slab], list(map(rows.take, parts)))
        for row, tokens in located.longer.items():
            own = [self._turned(tokens.take(part)) for part in parts]
            write_row(self._slabs, self._index, located.writes[row], own)

    def written(self) -> list[mx.array]:
        slabs = {span.slab for spans in self._located.writes for span in spans}
        return [part for slab in slabs for part in self._slabs.arrays[self._index][slab]]

    def attend(
        self,
        written: None,
        q: mx.array,
        scale: float,
        mask: CausalMaskSpec | None,
        sinks: mx.array | None,
    ) -> mx.array:
        located, window, outputs = self._located, mask.window if mask else None, []
        attend = partial(
            attention.attend, scale=scale, sinks=sinks, quantization=self._quantization
        )
        batches, partition = located.batches(window)
        for batch in batches:
            lanes = batch.read(self._slabs.arrays[self._index][batch.slab])
            pieces = [*self._read(batch.prefix), lanes]
            outputs.append(attend(batch.rows.take(q), pieces, mask=batch.mask))
        for row, tokens in located.longer.items():
            queries, pieces = self._turned(tokens.take(q)), self._read(located.reads[row])
            outputs.append(self._turned(attend(queries, pieces, mask=located.mask(row, window))))
        return partition.join(outputs)

    def _turned(self, heads: mx.array) -> mx.array:
        """Between the layout's form of one sequence and `[1, heads, tokens, size]`."""
        return heads.swapaxes(0, 2) if self.layout.packed else heads

    def _read(self, spans: Sequence[Span]) -> list[list[mx.array]]:
        return [self._slabs.read(self._index, span) for span in spans]


def write_row(slabs: Slabs, layer: int, spans: Sequence[Span], parts: Sequence[mx.array]) -> None:
    done = 0
    for span in spans:
        count = span.stop - span.start
        own = parts if len(spans) == 1 else [part[:, :, done : done + count] for part in parts]
        slabs.write(layer, span, own)
        done += count
