"""Multi-head latent attention (MLA) on pages: one launch for all the sequences of a pass."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda import device, expanded_attention
from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.backends.cuda.linear import dense_weight
from launcher.engine.backends.cuda.paged_attention import MAX_SPLITS, PagedStore, merge_splits
from launcher.engine.model.backend import Declined, LayerCache
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patches.mla import LatentView
from launcher.settings.sizes import MIB

_LATENT_SIZES = (32, 64, 128, 256, 512)
_ROPE_SIZES = (16, 32, 48, 64)
_HEADERS = "rows pages attention latent_attention"
_BLOCKS_PER_MULTIPROCESSOR = 1  # keys are split to reach this; a block takes most of the registers
_MIN_DECODE_SPLITS = 4  # so that one long sequence does not hold up a batch
_MAX_PARTIAL_BYTES = 16 * MIB  # of the splits' float32 sums


class _Tiling(NamedTuple):
    """The template arguments of `attend_latent` that divide a block's work among its warps."""

    groups: int  # of 16 queries
    parts: int  # warps for each group, each taking a part of the latent vector

    @property
    def queries(self) -> int:
        return 16 * self.groups

    @property
    def threads(self) -> int:
        return 32 * self.groups * self.parts


_FEW_QUERIES = _Tiling(groups=2, parts=4)  # the shortest time for one tile
_MANY_QUERIES = _Tiling(groups=4, parts=2)  # the fewest copies of each tile


class LatentStore(PagedStore):
    """Holds MLA's cache in pages. Its spec's `keys` are the latent vectors, and `values` rotary."""

    @staticmethod
    def decline(layer: LayerCacheSpec) -> Declined | None:
        """Return why the kernels cannot run this layer, or None if they can."""
        latent, rope_keys = layer.keys, layer.values
        if latent.dtype != rope_keys.dtype or latent.dtype.size != 2:
            return Declined("its latent vectors and rotary keys are not of one 16-bit type")
        if latent.size not in _LATENT_SIZES or rope_keys.size not in _ROPE_SIZES:
            return Declined(
                f"its latent size is not among {_LATENT_SIZES}, or its rotary among {_ROPE_SIZES}"
            )
        return Declined("its latent attention has a window") if layer.pool.window else None

    def layer_cache(self, forward_batch: ForwardBatch, table: mx.array, index: int) -> LayerCache:
        view = _PagedLatentView(forward_batch, table, self.layer, index)
        return LayerCache(view, written=view.writes.copy)


@dataclass(eq=False)
class _PagedLatentView(LatentView):
    """The object that layer number `index` gets as its mlx-lm cache during one forward pass."""

    layout: ForwardBatch
    table: mx.array
    layer: LayerCacheSpec
    index: int
    writes: list[mx.array] = field(default_factory=list)
    expansion: expanded_attention.Expansion | None = None

    def expand_with(self, embed_q: nn.Module, unembed_out: nn.Module, x: mx.array) -> bool:
        num_tokens, *other_seqs = self.layout.query_lens
        if num_tokens >= expanded_attention.MIN_TOKENS and not other_seqs:
            dtype = self.layer.keys.dtype
            weights = (dense_weight(layer, x).astype(dtype) for layer in (embed_q, unembed_out))
            expansion = expanded_attention.Expansion(self.layer, self.layout, *weights)
            if groups := expansion.choose_groups():
                self.expansion = replace(expansion, groups=groups)
        return bool(self.expansion)

    def write(self, latent: mx.array, rope_keys: mx.array) -> mx.array:
        """Write the new tokens, and return a dummy array that makes `attend` wait for that."""
        query_lens = self.layout.query_lens
        inputs = [*(x.astype(self.layer.keys.dtype) for x in (latent, rope_keys)), self.table]
        grid = max(query_lens), 1, len(query_lens)
        self.writes += _append_kernel(self.layer)(inputs, [(4,)], [mx.int32], [self.index], grid)
        return self.writes[-1]

    def attend(
        self, written: mx.array, queries: mx.array, rope_queries: mx.array, scale: float
    ) -> mx.array:
        dtype = self.layer.keys.dtype
        if self.expansion:
            parts = [part[:, :, 0].swapaxes(0, 1) for part in (queries * scale, rope_queries)]
            by_head = mx.concatenate(parts, axis=-1).astype(dtype)
            cached = [written, self.table]
            out = self.expansion.attend(_pages_type(self.layer), cached, self.index, by_head)
            return out.swapaxes(0, 1)[:, :, None].astype(queries.dtype)
        num_tokens, num_heads, _, latent_size = queries.shape
        queries_per_seq = [query_len * num_heads for query_len in self.layout.query_lens]
        tiling = _tiling(latent_size, max(queries_per_seq))
        blocks_per_seq = [-(-count // tiling.queries) for count in queries_per_seq]

        # Split the keys until there are enough blocks to fill the GPU.
        target_blocks = _BLOCKS_PER_MULTIPROCESSOR * device.current().multiprocessors
        min_splits = _MIN_DECODE_SPLITS if self.layout.decodes else 1
        max_splits = min(max(_MAX_PARTIAL_BYTES // (4 * queries.size), 1), MAX_SPLITS)
        num_splits = min(max(target_blocks // sum(blocks_per_seq), min_splits), max_splits)

        if num_splits == 1:
            shapes = [queries.shape, (1,)]
        else:  # float32 partial sums, and each split's softmax statistics
            shapes = [(*queries.shape, num_splits), (num_tokens, num_heads, num_splits, 2)]
        out, stats = _attend_kernel(self.layer, num_heads, tiling, scale)(
            [queries.astype(dtype), rope_queries.astype(dtype), written, self.table],
            shapes,
            [dtype if num_splits == 1 else mx.float32, mx.float32],
            [self.index],
            (max(blocks_per_seq), num_splits, len(blocks_per_seq)),
        )
        if num_splits > 1:
            out = merge_splits(out, stats, dtype)
        return out.astype(queries.dtype)


def _tiling(latent_size: int, num_queries: int) -> _Tiling:
    """Choose a tiling for sequences with up to `num_queries` queries: tokens times heads."""
    groups, parts = _FEW_QUERIES if num_queries <= _FEW_QUERIES.queries else _MANY_QUERIES
    return _Tiling(groups, min(parts, latent_size // 16))


def _pages_type(layer: LayerCacheSpec) -> str:
    return f"LatentPages<{is_bf16(layer.keys.dtype)}, {layer.keys.size}, {layer.values.size}>"


@cache
def _append_kernel(layer: LayerCacheSpec) -> Kernel:
    body = f"{_pages_type(layer)}::append((uint4*)latent, (uint4*)rope, (Row*)table, layer);"
    threads = -(-layer.token_bytes // (16 * 32)) * 32
    arrays = ["latent", "rope", "table", "stored"]
    return Kernel(_HEADERS, arrays, ["layer"], threads, body, early=True)


@cache
def _attend_kernel(layer: LayerCacheSpec, num_heads: int, tiling: _Tiling, scale: float) -> Kernel:
    stage_bytes = 32 * (layer.token_bytes + 16)
    shared_bytes = 2 * stage_bytes + 64 * tiling.threads
    body = f"""attend_latent<{_pages_type(layer)}, {num_heads}, {tiling.groups}, {tiling.parts},
        {shared_bytes}>((pair*)q, (pair*)rope_q, out, (float*)stats, (Row*)table, layer,
        {float(scale)!r}f);"""
    arrays = ["q", "rope_q", "stored", "table", "out", "stats"]
    return Kernel(_HEADERS, arrays, ["layer"], tiling.threads, body, shared_bytes, early=True)
