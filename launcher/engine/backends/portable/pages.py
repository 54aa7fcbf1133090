"""The portable store for full, windowed and latent layers."""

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
    uses_kernels = False

    def __init__(self, layers: Sequence[LayerCacheSpec]) -> None:
        self.layer, self.slabs = layers[0], Slabs(layers[0], len(layers))

    def allocate_padded(self, grown: Sequence[Blocks], spare: int) -> None:
        self.slabs.allow(spare)
        self.slabs.allocate(grown)

    def lane_of(self, blocks: Blocks) -> tuple[int, ...]:
        slab, lane, _ = self.slabs.stages[0].arrangement.places[blocks[-1]]
        return *slab, lane

    def allocate(self, blocks: Blocks) -> None:
        self.slabs.allocate([blocks])

    def free(self, blocks: Collection[int]) -> None:
        self.slabs.free(blocks)

    def save(self, block: int) -> Iterator[list[mx.array]]:
        for layer in range(len(self.slabs.arrays)):
            parts = [mx.contiguous(p) for p in self.slabs.read(layer, self._span(block, layer))]
            mx.eval(parts)
            yield parts

    def restore(self, block: int, saved: Iterable[list[mx.array]]) -> None:
        for layer, parts in enumerate(saved):
            self.slabs.write(layer, span := self._span(block, layer), parts)
            mx.eval(self.slabs.arrays[layer][span.slab])

    def build_metadata(
        self, layout: ForwardBatch, blocks: Sequence[Blocks]
    ) -> list[AttentionMetadata]:
        """For each layer."""
        if max(layout.query_lens) <= FEW_QUERIES:
            self.slabs.regroup(list(map(SeqPages.at, blocks, layout.context_lens)))
        return [
            located
            for layers, arrangement in self.slabs.stages
            for located in [AttentionMetadata(self.layer, layout, blocks, arrangement)]
            * len(layers)
        ]

    def layer_caches(
        self, layout: ForwardBatch, located: list[AttentionMetadata]
    ) -> list[LayerCache]:
        if self.layer.kind == "latent":
            return [mla_layer_cache(self.slabs, index, at) for index, at in enumerate(located)]
        views = [PagesView(self.slabs, index, at) for index, at in enumerate(located)]
        return [LayerCache(view, written=view.written) for view in views]

    def _span(self, block: int, layer: int) -> Span:
        arrangement = next(s.arrangement for s in self.slabs.stages if layer in s.layers)
        return arrangement.spans([block], range(PAGE_TOKENS))[0]
