"""Multi-head latent attention (MLA) on the attention kernel, as one wide, shared KV head."""

from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx

from launcher.engine.backends.cpu.attention import (
    MAX_HEAD_SIZE,
    NO_WINDOW,
    CpuPageStore,
    Options,
    Pages,
    append,
    attend,
)
from launcher.engine.backends.cpu.block_pool import Pass
from launcher.engine.backends.cpu.kernel import FLOAT_TYPES
from launcher.engine.model.backend import Declined, LayerCache
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patches.mla import LatentView
from launcher.memory.model_spec import PAGE_TOKENS


class CpuLatentStore(CpuPageStore):
    """Holds each token's latent vector followed by its rotary key, which together are its key."""

    @staticmethod
    def decline(layer: LayerCacheSpec) -> Declined | None:
        if layer.quantization:
            return Declined("its latent cache is quantized")
        if layer.keys.number != 1 or layer.keys.size + layer.values.size > MAX_HEAD_SIZE:
            return Declined(f"its latent and rotary keys are wider than {MAX_HEAD_SIZE}")
        return CpuPageStore.decline(layer)

    def layer_caches(self, forward_batch: ForwardBatch, metadata: Pass) -> list[LayerCache]:
        views = (
            _LatentView(forward_batch, metadata.table, self.layer, pages) for pages in self.pages
        )
        return [LayerCache(view, written=view.writes.copy) for view in views]

    @cached_property
    def first_pages(self) -> Pages:
        _, latent_size, dtype = self.layer.keys
        key_size = latent_size + self.layer.values.size
        return Pages(
            FLOAT_TYPES[dtype], PAGE_TOKENS, 1, key_size, latent_size, keys_hold_values=True
        )


@dataclass(eq=False)
class _LatentView(LatentView):
    """The object that one layer gets as its mlx-lm cache during one forward pass."""

    layout: ForwardBatch
    table: mx.array
    layer: LayerCacheSpec
    pages: Pages
    writes: list[mx.array] = field(default_factory=list)

    def write(self, latent: mx.array, rope_keys: mx.array) -> mx.array:
        keys = mx.concatenate([latent, rope_keys], axis=-1).astype(self.layer.keys.dtype)
        self.writes.append(append(self.pages, self.layout, self.table, keys, None))
        return self.writes[-1]

    def attend(
        self, written: mx.array, queries: mx.array, rope_queries: mx.array, scale: float
    ) -> mx.array:
        # The rotary queries are scaled already, and the kernel scales the whole score.
        unscaled = (rope_queries.astype(mx.float32) / scale).astype(queries.dtype)
        joined = mx.concatenate([queries, unscaled], axis=-1)
        pool = self.layer.pool
        options = Options(scale, pool.latest(NO_WINDOW), pool.keep)
        return attend(self.pages, self.layout, self.table, written, joined, options)
