"""Paged attention on the kernels of attention.h: one call for all the sequences of a pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.cpu.block_pool import BlockPool, Pass, spans_of
from launcher.engine.backends.cpu.kernel import FLOAT_TYPES, kernel_for
from launcher.engine.model.backend import Blocks, Declined, LayerCache
from launcher.engine.model.cache_adapters import AttentionView, CausalMaskSpec
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.memory.model_spec import PAGE_TOKENS

MAX_HEAD_SIZE = 640
NO_WINDOW = 2**30  # a window that covers any context


class Pages(NamedTuple):
    """The fields of `Pages` in attention.h."""

    dtype_number: int
    page_tokens: int
    num_heads: int
    key_size: int
    value_size: int
    bits: int = 0
    group_size: int = 0
    keys_hold_values: bool = False
    layer_offset: int = 0


class Options(NamedTuple):
    """How scores are computed, and which keys a token sees: `window` recent, `keep` first."""

    scale: float
    window: int
    keep: int
    soft_cap: float = 0
    sinks: mx.array | None = None
    sees_ahead: bool = False  # it also sees its sequence's later tokens in the pass


class CpuPageStore(BlockPool):
    """Holds the KV cache of attention layers in pages, laid out as attention.h describes."""

    @property
    def layer_bytes(self) -> int:
        return self.layer.token_bytes * PAGE_TOKENS

    @staticmethod
    def decline(layer: LayerCacheSpec) -> Declined | None:
        keys, values = layer.keys, layer.values
        if (keys.number, keys.dtype) != (values.number, values.dtype):
            return Declined("its keys and values differ in type or in their number of heads")
        if keys.dtype not in FLOAT_TYPES or max(keys.size, values.size) > MAX_HEAD_SIZE:
            return Declined(f"its heads are not of up to {MAX_HEAD_SIZE} floats")
        return None

    def build_metadata(self, forward_batch: ForwardBatch, block_tables: Sequence[Blocks]) -> Pass:
        spans = spans_of(forward_batch, block_tables)
        for span in spans:
            if span.context_len + span.num_tokens > len(span.blocks) * PAGE_TOKENS:
                raise IndexError("a sequence would write past its pages")
        return self.make_pass(spans)

    def layer_caches(self, forward_batch: ForwardBatch, metadata: Pass) -> list[LayerCache]:
        views = (
            _PagesView(forward_batch, metadata.table, self.layer, pages) for pages in self.pages
        )
        return [LayerCache(view, written=view.writes.copy) for view in views]

    @cached_property
    def first_pages(self) -> Pages:
        """The layout of the first layer's part of a page."""
        num_heads, key_size, dtype = self.layer.keys
        group_size, bits = self.layer.quantization or (0, 0)
        sizes = num_heads, key_size, self.layer.values.size
        return Pages(FLOAT_TYPES[dtype], PAGE_TOKENS, *sizes, bits, group_size)

    @cached_property
    def pages(self) -> list[Pages]:
        """The layout of each layer's part."""
        offsets = range(0, self._num_layers * self.layer_bytes, self.layer_bytes)
        return [self.first_pages._replace(layer_offset=offset) for offset in offsets]


@dataclass(eq=False)
class _PagesView(AttentionView):
    """The object that one layer gets as its mlx-lm cache during one forward pass."""

    layout: ForwardBatch
    table: mx.array
    layer: LayerCacheSpec
    pages: Pages
    writes: list[mx.array] = field(default_factory=list)

    def write(self, keys: mx.array, values: mx.array) -> mx.array:
        """Write the new keys and values to their pages."""
        dtype = self.layer.keys.dtype
        keys, values = (self._swap_token_axis(heads).astype(dtype) for heads in (keys, values))
        self.writes.append(append(self.pages, self.layout, self.table, keys, values))
        return self.writes[-1]

    def attend(
        self,
        written: mx.array,
        q: mx.array,
        scale: float,
        mask: CausalMaskSpec | None,
        sinks: mx.array | None,
    ) -> mx.array:
        pool = self.layer.pool
        window = pool.latest((mask.window if mask else None) or NO_WINDOW)
        sees_ahead = bool(mask and mask.sees_ahead)
        options = Options(scale, window, pool.keep, self.layer.soft_cap or 0, sinks, sees_ahead)
        queries = self._swap_token_axis(q)
        return self._swap_token_axis(
            attend(self.pages, self.layout, self.table, written, queries, options)
        )

    def _swap_token_axis(self, heads: mx.array) -> mx.array:
        """Convert between the model's layout of heads and `[tokens, heads, 1, size]`."""
        return heads if self.layout.packed else heads.swapaxes(0, 2)


def append(
    pages: Pages, batch: ForwardBatch, table: mx.array, keys: mx.array, values: mx.array | None
) -> mx.array:
    """Write a pass's tokens to their pages. Return a dummy array, for `attend` to depend on."""
    kernel = kernel_for("append", (*pages, len(batch.query_lens)), (((1,), mx.uint32),))
    return kernel(table, keys, values)[0]


def attend(
    pages: Pages,
    batch: ForwardBatch,
    table: mx.array,
    written: mx.array,
    queries: mx.array,
    options: Options,
) -> mx.array:
    """Attend from `[tokens, heads, 1, size]` to each sequence's pages."""
    scale, window, keep, soft_cap, sinks, sees_ahead = options
    shape, dtype = queries.shape, queries.dtype
    scalars = (
        *(*pages, len(batch.query_lens), FLOAT_TYPES[dtype], shape[1]),
        *(window, keep, sees_ahead, float(scale), float(soft_cap)),
    )
    kernel = kernel_for("attend", scalars, (((*shape[:-1], pages.value_size), dtype),))
    return kernel(table, written, queries, None if sinks is None else sinks.astype(mx.float32))[0]
