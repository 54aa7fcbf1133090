"""Slab caches for latent layers such as MLA, whose code needs keys and values as single arrays."""

from dataclasses import dataclass, field
from functools import partial

import mlx.core as mx

from launcher.engine.backends.portable.attention import join
from launcher.engine.backends.portable.batches import AttentionBatch
from launcher.engine.backends.portable.page_views import AttentionMetadata, write_seq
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


def mla_layer_cache(slabs: Slabs, index: int, metadata: AttentionMetadata) -> LayerCache:
    """Return the cache of the store's layer `index` for one pass."""
    latent_layer = _LatentLayer(slabs, index, metadata)
    forward_batch = metadata.forward_batch
    caches = [
        LatentCache(metadata.layer.pool, context_len, partial(latent_layer.append, seq_index))
        for seq_index, context_len in enumerate(forward_batch.context_lens)
    ]
    is_batched = forward_batch.packed and forward_batch.decodes and metadata.layer.takes_batches
    batched = latent_layer.batched(caches) if is_batched else None
    return LayerCache(SequenceViews(forward_batch, caches, batched), latent_layer.flush_writes)


@dataclass(eq=False)
class _LatentLayer:
    """One latent layer's reads and writes during one pass."""

    slabs: Slabs
    index: int
    metadata: AttentionMetadata
    deferred_writes: list[tuple[list[Span], list[mx.array]]] = field(default_factory=list)

    def batched(self, seq_caches: list[LatentCache]) -> Batched:
        """Divide a decode batch. A sequence with a prefix in another lane runs alone, on a copy."""
        batches, partition = self.metadata.batches(None)
        together = [batch for batch in batches if not batch.prefix]
        alone = [
            seq_index for batch in batches if batch.prefix for seq_index in batch.selection.rows
        ]
        if alone:
            rows = [Selection([seq_index], len(seq_caches)) for seq_index in alone]
            partition = Partition([*(batch.selection for batch in together), *rows])
        caches = [*map(self._batch, together), *(seq_caches[seq_index] for seq_index in alone)]
        return Batched(partition, caches, (partition, [batch.key for batch in together]))

    def append(self, seq_index: int, keys: mx.array, values: mx.array) -> KeysAndValues:
        """Add one sequence's new keys and values, and return all that it attends to.

        A write to a shared slab is deferred, because MLX would copy the whole slab while another
        sequence's read of it is pending.
        """
        writes = self.metadata.writes[seq_index]
        reads = self.metadata.reads[seq_index]
        if len(self.metadata.writes) == 1 or all(span.slab.lanes == 1 for span in writes):
            write_seq(self.slabs, self.index, writes, [keys, values])
            keys, values = join([self.slabs.read(self.index, span) for span in reads])
            return keys, values
        earlier = [
            self.slabs.read(self.index, span) for span in _drop_last_tokens(reads, keys.shape[2])
        ]
        joined = join([*earlier, [keys, values]])
        self.deferred_writes.append((writes, mx.depends([keys, values], list(joined))))
        return joined[0], joined[1]

    def flush_writes(self) -> list[mx.array]:
        """Make the deferred writes after all reads, and return the arrays that were written."""
        deferred = self.deferred_writes
        self.deferred_writes = []
        for spans, parts in deferred:
            after_all_reads = mx.depends(
                parts, [part for _, other_parts in deferred for part in other_parts]
            )
            write_seq(self.slabs, self.index, spans, after_all_reads)
        written = {span.slab for spans in self.metadata.writes for span in spans}
        return [part for slab in written for part in self.slabs.arrays[self.index][slab]]

    def _batch(self, batch: AttentionBatch) -> LatentBatch:
        """Make the cache for sequences that each lie wholly in one lane of the same slab."""
        slab_arrays = self.slabs.arrays[self.index][batch.slab]
        selection = batch.selection

        def append(keys: mx.array, values: mx.array) -> KeysAndValues:
            batch.writes.apply(
                slab_arrays, [selection.without_gaps(keys), selection.without_gaps(values)]
            )
            keys, values = batch.read(slab_arrays)
            return keys, values

        return LatentBatch(selection.take(self.metadata.forward_batch.offset), batch.mask, append)


def _drop_last_tokens(spans: list[Span], num_tokens: int) -> list[Span]:
    """Return the spans without their last `num_tokens` tokens."""
    spans = list(spans)
    while num_tokens:
        last = spans.pop()
        length = last.stop - last.start
        if length > num_tokens:
            return [*spans, last._replace(stop=last.stop - num_tokens)]
        num_tokens -= length
    return spans
