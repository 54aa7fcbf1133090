"""Attention over slabs: sequences with one new token run in batches, and the others one by one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import mlx.core as mx

from launcher.engine.backends.portable import attention
from launcher.engine.backends.portable.attention import FEW_QUERIES, PartialAttention
from launcher.engine.backends.portable.batches import AttentionBatch, SlabWrites, batches_of
from launcher.engine.backends.portable.shared_prefix import (
    SharedPrefix,
    attend_to_prefix,
    find_shared_prefixes,
)
from launcher.engine.backends.portable.slab_layout import Slab, SlabLayout, Span
from launcher.engine.backends.portable.slabs import Slabs
from launcher.engine.model.backend import Blocks
from launcher.engine.model.cache_adapters import AttentionView, CausalMaskSpec
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.selection import Partition, Selection


@dataclass(eq=False)
class AttentionMetadata:
    """Where a pass reads and writes. Layers with the same slab layout share one instance."""

    layer: LayerCacheSpec
    forward_batch: ForwardBatch
    block_tables: Sequence[Blocks]
    slab_layout: SlabLayout
    _batches: dict[int | None, tuple[list[AttentionBatch], Partition]] = field(default_factory=dict)
    _masks: dict[tuple[int, int | None, bool], Any] = field(default_factory=dict)

    @cached_property
    def writes(self) -> list[list[Span]]:
        """The spans that each sequence's new tokens are written to."""
        return [
            self.slab_layout.spans(blocks, range(context_len, context_len + query_len))
            for blocks, context_len, query_len in self._seqs()
        ]

    @cached_property
    def reads(self) -> list[list[Span]]:
        """The spans that each sequence attends to."""
        return self._reads(None)

    @cached_property
    def multi_token_seqs(self) -> dict[int, Selection]:
        """The input's rows for each sequence that has several new tokens, by its index."""
        starts = self.forward_batch.query_start_loc if self.forward_batch.packed else [0, 1]
        indices = [
            seq_index
            for seq_index, length in enumerate(self.forward_batch.query_lens)
            if length > 1
        ]
        return {
            seq_index: Selection(range(*starts[seq_index : seq_index + 2]), starts[-1])
            for seq_index in indices
        }

    @cached_property
    def writes_by_slab(self) -> list[tuple[Selection, SlabWrites]]:
        """The KV writes of single-token sequences, grouped by slab."""
        slabs: dict[Slab, dict[int, Span]] = {}
        for token, (span,) in self._single_token_seqs(self.writes).items():
            slabs.setdefault(span.slab, {})[token] = span
        return [
            (
                Selection(list(spans), self.forward_batch.query_start_loc[-1]),
                SlabWrites(slab, list(spans.values())),
            )
            for slab, spans in slabs.items()
        ]

    @cached_property
    def shared_prefixes(self) -> list[SharedPrefix]:
        """The long prefixes that are read once for several sequences, in a layer with no window.

        Its calls are numbered as in the partition of `batches`. A prefill chunk takes no part,
        since it has no reservation for the scores.
        """
        batches, _ = self.batches(None)
        calls = [(batch.selection, batch.prefix) for batch in batches]
        speculates = self.forward_batch.verifies or self.forward_batch.is_draft
        for seq_index, tokens in self.multi_token_seqs.items():
            takes_part = speculates and len(tokens.indices) <= FEW_QUERIES
            calls.append((tokens, self.reads[seq_index] if takes_part else ()))
        return find_shared_prefixes(calls, Counter(span for spans in self.reads for span in spans))

    def batches(self, window: int | None) -> tuple[list[AttentionBatch], Partition]:
        """Return the attention batches of single-token sequences, and a partition of all rows.

        The partition has those batches first, and then each multi-token sequence.
        """
        if window not in self._batches:
            reads = self._single_token_seqs(self._reads(window) if window else self.reads)
            batches = batches_of(reads, self.forward_batch.query_start_loc[-1])
            partition = Partition(
                [*(batch.selection for batch in batches), *self.multi_token_seqs.values()]
            )
            self._batches[window] = batches, partition
        return self._batches[window]

    def mask(self, seq_index: int, window: int | None, sees_ahead: bool = False) -> Any:
        """Return the mask of a multi-token sequence, which is built once for all layers."""
        key = seq_index, window, sees_ahead
        if key not in self._masks:
            context_len = self.forward_batch.context_lens[seq_index]
            query_len = self.forward_batch.query_lens[seq_index]
            self._masks[key] = attention.make_mask(
                self.layer.pool, context_len, query_len, window, sees_ahead
            )
        return self._masks[key]

    def _single_token_seqs(self, spans: list[list[Span]]) -> dict[int, list[Span]]:
        """Keep the spans of single-token sequences, keyed by the token's row in the input."""
        starts = self.forward_batch.query_start_loc
        return {
            starts[seq_index]: seq_spans
            for seq_index, seq_spans in enumerate(spans)
            if seq_index not in self.multi_token_seqs
        }

    def _seqs(self) -> Iterator[tuple[Blocks, int, int]]:
        return zip(
            self.block_tables,
            self.forward_batch.context_lens,
            self.forward_batch.query_lens,
            strict=True,
        )

    def _reads(self, window: int | None) -> list[list[Span]]:
        pool = self.layer.pool
        spans = self.slab_layout.spans
        return [
            [
                span
                for positions in attention.visible_ranges(pool, context_len, query_len, window)
                for span in spans(blocks, positions)
            ]
            for blocks, context_len, query_len in self._seqs()
        ]


class PagesView(AttentionView):
    """One attention layer's cache during one pass."""

    def __init__(self, slabs: Slabs, index: int, metadata: AttentionMetadata) -> None:
        self.layout = metadata.forward_batch
        self._slabs = slabs
        self._index = index
        self._metadata = metadata
        self._quantization = metadata.layer.quantization

    def write(self, keys: mx.array, values: mx.array) -> None:
        """Write all sequences' KV before any is read, so that MLX updates slabs in place."""
        parts = [keys, values]
        metadata = self._metadata
        if self._quantization:
            parts = [part for x in parts for part in mx.quantize(x, *self._quantization)]
        for selection, writes in metadata.writes_by_slab:
            writes.apply(
                self._slabs.arrays[self._index][writes.slab], list(map(selection.take, parts))
            )
        for seq_index, tokens in metadata.multi_token_seqs.items():
            seq_parts = [self._swap_token_axis(tokens.take(part)) for part in parts]
            write_seq(self._slabs, self._index, metadata.writes[seq_index], seq_parts)

    def written(self) -> list[mx.array]:
        """Return this layer's arrays of the slabs that the pass writes to."""
        slabs = {span.slab for spans in self._metadata.writes for span in spans}
        return [part for slab in slabs for part in self._slabs.arrays[self._index][slab]]

    def attend(
        self,
        written: None,
        q: mx.array,
        scale: float,
        mask: CausalMaskSpec | None,
        sinks: mx.array | None,
    ) -> mx.array:
        """Run one attention call for each batch, and one for each multi-token sequence."""
        metadata = self._metadata
        window = mask.window if mask else None
        outputs = []
        attend = partial(
            attention.attend,
            scale=scale,
            sinks=sinks,
            quantization=self._quantization,
            verifies=self.layout.verifies,
        )
        batches, partition = metadata.batches(window)
        shared = [] if window or metadata.layer.pool.window else metadata.shared_prefixes
        prefixes = self._attend_to_prefixes(shared, q, scale)
        done = {prefix.span for prefix in shared}
        for call, batch in enumerate(batches):
            lanes = batch.read(self._slabs.arrays[self._index][batch.slab])
            pieces = [*self._read([span for span in batch.prefix if span not in done]), lanes]
            batch_mask = batch.mask
            if call in prefixes and batch_mask is not None:  # all of `batch.prefix` is visible
                batch_mask = batch_mask[..., -sum(piece[0].shape[2] for piece in pieces) :]
            queries = batch.selection.take(q)
            outputs.append(attend(queries, pieces, mask=batch_mask, prefix=prefixes.get(call)))
        for call, (seq_index, tokens) in enumerate(metadata.multi_token_seqs.items(), len(batches)):
            spans = metadata.reads[seq_index]
            if prefix := prefixes.get(call):
                prefix = PartialAttention(*map(self._swap_token_axis, prefix))
                spans = [span for span in spans if span not in done]
            queries = self._swap_token_axis(tokens.take(q))
            seq_mask = metadata.mask(seq_index, window, bool(mask and mask.sees_ahead))
            output = attend(queries, self._read(spans), mask=seq_mask, prefix=prefix)
            outputs.append(self._swap_token_axis(output))
        return partition.join(outputs)

    def _attend_to_prefixes(
        self, shared: Sequence[SharedPrefix], q: mx.array, scale: float
    ) -> dict[int, PartialAttention]:
        """Return the attention over shared prefixes, for each call whose rows have any."""
        by_call: dict[int, PartialAttention] = {}
        for span, rows, places in shared:
            piece = self._slabs.read(self._index, span)
            output, log_sum_exp = attend_to_prefix(rows.take(q), piece, scale, self._quantization)
            for call, place in places.items():
                result = PartialAttention(output[place], log_sum_exp[place])
                by_call[call] = by_call[call].merge(result) if call in by_call else result
        return by_call

    def _swap_token_axis(self, heads: mx.array) -> mx.array:
        """Convert one sequence between the pass's shape and `[1, heads, tokens, size]`."""
        return heads.swapaxes(0, 2) if self.layout.packed else heads

    def _read(self, spans: Sequence[Span]) -> list[list[mx.array]]:
        return [self._slabs.read(self._index, span) for span in spans]


def write_seq(slabs: Slabs, layer: int, spans: Sequence[Span], parts: Sequence[mx.array]) -> None:
    """Write one sequence's new tokens across its spans."""
    start = 0
    for span in spans:
        num_tokens = span.stop - span.start
        span_parts = (
            parts if len(spans) == 1 else [part[:, :, start : start + num_tokens] for part in parts]
        )
        slabs.write(layer, span, span_parts)
        start += num_tokens
