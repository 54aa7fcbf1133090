"""The portable store for layers with full, sliding-window or latent attention."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import mlx.core as mx

from launcher.engine.backends.portable.attention import FEW_QUERIES
from launcher.engine.backends.portable.mla import mla_layer_cache
from launcher.engine.backends.portable.page_views import AttentionMetadata, PagesView
from launcher.engine.backends.portable.slab_compaction import SeqPages
from launcher.engine.backends.portable.slab_layout import Span
from launcher.engine.backends.portable.slabs import Slabs
from launcher.engine.model.backend import Blocks, LayerCache
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.memory.model_spec import PAGE_TOKENS


class PageStore:
    """A `PaddedKVCachePool` whose blocks are pages of KV, kept in slabs."""

    uses_kernels = False

    def __init__(self, layers: Sequence[LayerCacheSpec]) -> None:
        self.layer = layers[0]
        self.slabs = Slabs(layers[0], len(layers))

    def allocate_padded(self, grown: Sequence[Blocks], num_spare_blocks: int) -> None:
        self.slabs.limit_padding(num_spare_blocks)
        self.slabs.allocate(grown)

    def zero_padding(self) -> None:
        self.slabs.zero_padding()

    def lane_of(self, blocks: Blocks) -> tuple[int, ...]:
        slab, lane, _ = self.slabs.layer_groups[0].slab_layout.places[blocks[-1]]
        return *slab, lane

    def allocate(self, blocks: Blocks) -> None:
        self.slabs.allocate([blocks])

    def free(self, blocks: Collection[int]) -> None:
        self.slabs.free(blocks)

    def save(self, block: int) -> Iterator[list[mx.array]]:
        for layer in range(len(self.slabs.arrays)):
            parts = [
                mx.contiguous(part) for part in self.slabs.read(layer, self._span(block, layer))
            ]
            mx.eval(parts)
            yield parts

    def restore(self, block: int, saved: Iterable[list[mx.array]]) -> None:
        written = []
        for layer, parts in enumerate(saved):
            span = self._span(block, layer)
            self.slabs.write(layer, span, parts)
            written.append(self.slabs.arrays[layer][span.slab])
            mx.async_eval(written[-1])  # a wait for each layer would take longer than its copy
        mx.eval(written)

    def build_metadata(
        self, forward_batch: ForwardBatch, block_tables: Sequence[Blocks]
    ) -> list[AttentionMetadata]:
        """Return each layer's metadata. A short pass first advances the compaction of slabs."""
        if max(forward_batch.query_lens) <= FEW_QUERIES and not forward_batch.is_draft:
            self.slabs.compact(list(map(SeqPages.at, block_tables, forward_batch.context_lens)))
        metadata = []
        for layers, slab_layout in self.slabs.layer_groups:
            metadata += [
                AttentionMetadata(self.layer, forward_batch, block_tables, slab_layout)
            ] * len(layers)
        return metadata

    def layer_caches(
        self, forward_batch: ForwardBatch, metadata: list[AttentionMetadata]
    ) -> list[LayerCache]:
        if self.layer.kind == "latent":
            return [
                mla_layer_cache(self.slabs, index, layer_metadata)
                for index, layer_metadata in enumerate(metadata)
            ]
        views = [
            PagesView(self.slabs, index, layer_metadata)
            for index, layer_metadata in enumerate(metadata)
        ]
        return [LayerCache(view, written=view.written) for view in views]

    def _span(self, block: int, layer: int) -> Span:
        """Return where a whole page lies in one layer."""
        slab_layout = next(
            group.slab_layout for group in self.slabs.layer_groups if layer in group.layers
        )
        return slab_layout.spans([block], range(PAGE_TOKENS))[0]
