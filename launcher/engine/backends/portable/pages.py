"""The portable store for full, windowed and latent layers."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx

from launcher.engine.backends.portable import attention
from launcher.engine.backends.portable.extents import Extents, Span
from launcher.engine.model.backend import Blocks, Shown
from launcher.engine.model.layers import Layer
from launcher.engine.model.layout import Layout
from launcher.engine.model.views import AttentionView, Causal, LatentCache, SequenceViews
from launcher.planning.shape import PAGE_TOKENS


@dataclass(frozen=True)
class _Row:
    """One sequence's part of a pass, the same in every layer."""

    past: int
    count: int
    writes: list[Span]
    reads: list[Span]
    masks: dict[int | None, Any] = field(default_factory=dict)

    def write(self, layer: int, parts: Sequence[mx.array]) -> None:
        done = 0
        for span in self.writes:
            count = span.stop - span.start
            whole = count == self.count
            span.write(layer, parts if whole else [p[:, :, done : done + count] for p in parts])
            done += count

    def read(self, layer: int) -> list[list[mx.array]]:
        return [span.read(layer) for span in self.reads]

    def append(self, layer: int, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.write(layer, [keys, values])
        keys, values = attention.join(self.read(layer))
        return keys, values


class PageStore:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layer, self._extents = layers[0], Extents(len(layers), layers[0].parts)

    def hold(self, blocks: Blocks) -> None:
        self._extents.hold(blocks)

    def free(self, blocks: Collection[int]) -> None:
        self._extents.free(blocks)

    def save(self, block: int) -> Iterator[list[mx.array]]:
        (span,) = self._extents.spans([block], 0, PAGE_TOKENS)
        for layer in range(self._extents.layers):
            parts = [mx.contiguous(part) for part in span.read(layer)]
            mx.eval(parts)
            yield parts

    def restore(self, block: int, saved: Iterable[list[mx.array]]) -> None:
        (span,) = self._extents.spans([block], 0, PAGE_TOKENS)
        for layer, parts in enumerate(saved):
            span.write(layer, parts)
            mx.eval(span.extent.layers[layer])

    def locate(self, layout: Layout, blocks: Sequence[Blocks]) -> list[_Row]:
        spans, rows = self._extents.spans, []
        for past, count, pages in zip(layout.pasts, layout.counts, blocks, strict=True):
            seen = attention.visible_ranges(self._layer.pool, past, count)
            reads = [span for each in seen for span in spans(pages, each.start, each.stop)]
            rows.append(_Row(past, count, spans(pages, past, past + count), reads))
        return rows

    def show(self, layout: Layout, located: list[_Row]) -> list[Shown]:
        indices = range(self._extents.layers)
        if self._layer.kind == "latent":
            return [self._show_latent(layout, located, index) for index in indices]
        return [Shown(_PagesView(layout, self._layer, located, index)) for index in indices]

    def _show_latent(self, layout: Layout, rows: list[_Row], index: int) -> Shown:
        def written() -> list[mx.array]:
            return [a for row in rows for span in row.writes for a in span.extent.layers[index]]

        caches = [LatentCache(self._layer.pool, r.past, partial(r.append, index)) for r in rows]
        return Shown(SequenceViews(layout, caches), written)


@dataclass(eq=False)
class _PagesView(AttentionView):
    layout: Layout
    layer: Layer
    rows: list[_Row]
    index: int

    def write(self, keys: mx.array, values: mx.array) -> None:
        """Every row writes before any reads, or MLX could not update a shared extent in place."""
        parts = [keys, values]
        if quantization := self.layer.quantization:
            parts = [part for each in parts for part in mx.quantize(each, *quantization)]
        for row, *own in zip(self.rows, *map(self.layout.split, parts), strict=True):
            row.write(self.index, own)

    def attend(
        self, written: None, q: mx.array, scale: float, mask: Causal | None, sinks: mx.array | None
    ) -> mx.array:
        layer, window, outputs = self.layer, mask.window if mask else None, []
        for row, queries in zip(self.rows, self.layout.split(q), strict=True):
            if window not in row.masks:
                row.masks[window] = attention.make_mask(layer.pool, row.past, row.count, window)
            pieces, own_mask = row.read(self.index), row.masks[window]
            outputs.append(
                attention.attend(queries, pieces, scale, own_mask, sinks, layer.quantization)
            )
        return self.layout.join(outputs)
