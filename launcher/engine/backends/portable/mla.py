"""Slabs for a layer that works on its keys and values itself, and so needs each in one array."""

from dataclasses import dataclass, field
from functools import partial

import mlx.core as mx

from launcher.engine.backends.portable.attention import join
from launcher.engine.backends.portable.batches import AttentionBatch
from launcher.engine.backends.portable.page_views import AttentionMetadata, write_row
from launcher.engine.backends.portable.slab_layout import Span
from launcher.engine.backends.portable.slabs import Slabs
from launcher.engine.model.backend import LayerCache
from launcher.engine.model.cache_adapters import (
    Batched,
    KeysAndValues,
    LatentBatch,
    LatentCache,
    SequenceViews,
)
from launcher.engine.model.selection import Partition, Selection


def mla_layer_cache(slabs: Slabs, index: int, located: AttentionMetadata) -> LayerCache:
    own, layout = _LatentLayer(slabs, index, located), located.layout
    caches = [
        LatentCache(located.layer.pool, past, partial(own.append, row))
        for row, past in enumerate(layout.context_lens)
    ]
    batches = layout.packed and layout.decodes and located.layer.takes_batches
    return LayerCache(
        SequenceViews(layout, caches, own.batched(caches) if batches else None), own.settle
    )


@dataclass(eq=False)
class _LatentLayer:
    slabs: Slabs
    index: int
    located: AttentionMetadata
    late: list[tuple[list[Span], list[mx.array]]] = field(default_factory=list)

    def batched(self, singles: list[LatentCache]) -> Batched:
        """A row with a prefix in another lane is given a copy, and so goes alone."""
        batches, partition = self.located.batches(None)
        together = [batch for batch in batches if not batch.prefix]
        alone = [row for batch in batches if batch.prefix for row in batch.rows.wanted]
        if alone:
            rows = [Selection([row], len(singles)) for row in alone]
            partition = Partition([*(batch.rows for batch in together), *rows])
        caches = [*map(self._batch, together), *(singles[row] for row in alone)]
        return Batched(partition, caches, (partition, [batch.key for batch in together]))

    def append(self, row: int, keys: mx.array, values: mx.array) -> KeysAndValues:
        """Writing to a slab copies it while another row's read is pending, so that comes later."""
        writes, reads = self.located.writes[row], self.located.reads[row]
        if len(self.located.writes) == 1 or all(span.slab.lanes == 1 for span in writes):
            write_row(self.slabs, self.index, writes, [keys, values])
            keys, values = join([self.slabs.read(self.index, span) for span in reads])
            return keys, values
        earlier = [self.slabs.read(self.index, span) for span in _without(reads, keys.shape[2])]
        joined = join([*earlier, [keys, values]])
        self.late.append((writes, mx.depends([keys, values], list(joined))))
        return joined[0], joined[1]

    def settle(self) -> list[mx.array]:
        late, self.late = self.late, []
        for spans, parts in late:
            after_all = mx.depends(parts, [part for _, each in late for part in each])
            write_row(self.slabs, self.index, spans, after_all)
        written = {span.slab for spans in self.located.writes for span in spans}
        return [part for slab in written for part in self.slabs.arrays[self.index][slab]]

    def _batch(self, batch: AttentionBatch) -> LatentBatch:
        held, rows = self.slabs.arrays[self.index][batch.slab], batch.rows

        def append(keys: mx.array, values: mx.array) -> KeysAndValues:
            batch.writes.apply(held, [rows.without_gaps(keys), rows.without_gaps(values)])
            keys, values = batch.read(held)
            return keys, values

        return LatentBatch(rows.take(self.located.layout.offset), batch.mask, append)


def _without(spans: list[Span], tokens: int) -> list[Span]:
    """All but the last `tokens`."""
    spans = list(spans)
    while tokens:
        last = spans.pop()
        if (length := last.stop - last.start) > tokens:
            return [*spans, last._replace(stop=last.stop - tokens)]
        tokens -= length
    return spans
