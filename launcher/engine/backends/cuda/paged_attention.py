"""Paged attention: one launch for all the sequences of a pass, whatever their lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda import device, warpgroup_attention
from launcher.engine.backends.cuda.block_pool import BlockPool
from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.model.backend import Blocks, Declined, LayerCache
from launcher.engine.model.cache_adapters import AttentionView, CausalMaskSpec
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.memory.model_spec import PAGE_TOKENS

_HEAD_SIZES = (32, 64, 96, 128, 160, 192, 224, 256, 512)
_WIDEST_PART = 256  # the most dimensions of a value head that one warp's registers hold
_FEW_SPLITS = 64  # more splits are merged by a larger thread block
_SHARED_BYTES = 99 * 1024  # the most that a GB10 gives a block
_SCORE_BYTES = 16 * 32 * 4  # the float32 scores of a warp's 16 queries and a tile's 32 keys
_BUSY_WARPS = 8  # warps per multiprocessor that saturate memory; keys are split to reach this
_MIN_DECODE_SPLITS = 8  # so that one long sequence does not hold up a batch
MAX_SPLITS = 256
_NO_WINDOW = 2**30  # a window that covers any context


class _Tiling(NamedTuple):
    """The template arguments of `attend` in attention.cuh that divide the work among warps."""

    stack: int = 1  # a warp takes 16 x `stack` queries
    warps: int = 4  # per thread block
    stages: int = 0  # KV tiles staged in shared memory; with 0, warps read global memory directly

    @property
    def mates(self) -> int:
        """The number of warps that share the same queries, each taking part of a wide head."""
        return 2 if self.stages == 1 else 1

    @property
    def team(self) -> int:
        """The number of warps that go through the same KV tiles together."""
        return self.warps if self.stages else 1

    @property
    def queries(self) -> int:
        """The number of queries that one team takes."""
        return 16 * self.stack * self.team // self.mates


class PagedStore(BlockPool):
    """Holds the KV cache of attention layers in pages, laid out as pages.cuh describes."""

    @property
    def layer_bytes(self) -> int:
        return self.layer.token_bytes * PAGE_TOKENS

    @staticmethod
    def decline(layer: LayerCacheSpec) -> Declined | None:
        """Return why the kernels cannot run this layer, or None if they can."""
        keys = layer.keys
        values = layer.values
        quantization = layer.quantization
        if keys.dtype != values.dtype or keys.dtype.size != 2:
            return Declined("its keys and values are not of one 16-bit type")
        if keys.number != values.number or not {keys.size, values.size} <= {*_HEAD_SIZES}:
            return Declined(f"its heads are not of a size among {_HEAD_SIZES}")
        if quantization and any(heads.size * quantization.bits % 128 for heads in (keys, values)):
            return Declined("a quantized head is no whole number of 16 bytes")
        return None

    def build_metadata(self, forward_batch: ForwardBatch, block_tables: Sequence[Blocks]) -> Any:
        """Check that every sequence has pages for its new tokens, then build the metadata."""
        for context_len, query_len, block_table in zip(
            forward_batch.context_lens, forward_batch.query_lens, block_tables, strict=True
        ):
            if context_len + query_len > len(block_table) * PAGE_TOKENS:
                raise IndexError("a row would write past its pages")
        return super().build_metadata(forward_batch, block_tables)

    def layer_cache(self, forward_batch: ForwardBatch, table: mx.array, index: int) -> LayerCache:
        view = PagedView(forward_batch, table, self.layer, index)
        return LayerCache(view, written=view.writes.copy)


@dataclass(eq=False)
class PagedView(AttentionView):
    """The object that layer number `index` gets as its mlx-lm cache during one forward pass."""

    layout: ForwardBatch
    table: mx.array
    layer: LayerCacheSpec
    index: int
    writes: list[mx.array] = field(default_factory=list)

    def write(self, keys: mx.array, values: mx.array) -> mx.array:
        """Write the new keys and values to their pages.

        Return a dummy array, which `attend` takes as an input so that it runs after the write.
        """
        query_lens = self.layout.query_lens
        dtype = self.layer.keys.dtype
        inputs = [
            *(self._swap_token_axis(array).astype(dtype) for array in (keys, values)),
            self.table,
        ]
        grid = max(query_lens), self.layer.keys.number, len(query_lens)
        self.writes += _append_kernel(self.layer)(inputs, [(4,)], [mx.int32], [self.index], grid)
        return self.writes[-1]

    def attend(
        self,
        written: mx.array,
        q: mx.array,
        scale: float,
        mask: CausalMaskSpec | None,
        sinks: mx.array | None,
    ) -> mx.array:
        """Return the attention of `q` over the cached keys and values, the new ones included."""
        layer = self.layer
        queries = self._swap_token_axis(q).astype(layer.keys.dtype)
        window = layer.pool.latest((mask.window if mask else None) or _NO_WINDOW)
        sees_ahead = bool(mask and mask.sees_ahead)
        is_plain = window == _NO_WINDOW and not sees_ahead and sinks is None
        gqa_ratio = queries.shape[1] // layer.keys.number
        inputs = [queries, written, self.table]
        if is_plain and warpgroup_attention.should_use(layer, self.layout, gqa_ratio):
            out = warpgroup_attention.attend(
                layer, pages_type(layer), self.layout, inputs, scale, self.index
            )
        else:
            out = self._attend_by_warps(inputs, scale, window, sees_ahead, sinks)
        return self._swap_token_axis(out).astype(q.dtype)

    def _attend_by_warps(
        self,
        inputs: list[mx.array],
        scale: float,
        window: int,
        sees_ahead: bool,
        sinks: mx.array | None,
    ) -> mx.array:
        """Launch the kernel of attention.cuh, which takes any layer and any pass."""
        layer = self.layer
        query_lens = self.layout.query_lens
        dtype = layer.keys.dtype
        queries = inputs[0]
        num_tokens, num_heads = queries.shape[:2]
        gqa_ratio = num_heads // layer.keys.number
        value_size = layer.values.size
        tiling = _tiling(layer, max(query_lens) * gqa_ratio)
        teams_per_seq = [-(-query_len * gqa_ratio // tiling.queries) for query_len in query_lens]
        head_blocks = layer.keys.number * _num_value_parts(layer) // tiling.mates

        # Split the keys (split-K) until there are enough warps to fill the GPU.
        has_few_queries = max(query_lens) * gqa_ratio <= 16 or self.layout.decodes
        min_splits = _MIN_DECODE_SPLITS if has_few_queries else 1
        target_warps = _BUSY_WARPS * device.current().multiprocessors
        splits_to_fill_gpu = target_warps // (sum(teams_per_seq) * tiling.team * head_blocks)
        num_splits = min(max(splits_to_fill_gpu, min_splits), MAX_SPLITS)

        sink_inputs = [] if sinks is None else [sinks.astype(dtype)]
        shape = num_tokens, num_heads, 1, value_size
        kernel = _attend_kernel(layer, gqa_ratio, tiling, scale, bool(sink_inputs), sees_ahead)
        query_blocks = -(-max(teams_per_seq) * tiling.team * num_splits // tiling.warps)
        if num_splits == 1:
            output_shapes = [shape, (1,)]
            output_dtypes = [dtype, mx.float32]
        else:  # float32 partial sums, and each split's softmax statistics
            output_shapes = [(*shape, num_splits), (num_tokens, num_heads, num_splits, 2)]
            output_dtypes = [mx.float32, mx.float32]
        out, stats = kernel(
            [*inputs, *sink_inputs],
            output_shapes,
            output_dtypes,
            [self.index, num_splits, max(teams_per_seq), window],
            (query_blocks, head_blocks, len(query_lens)),
        )
        return merge_splits(out, stats, dtype, *sink_inputs) if num_splits > 1 else out

    def _swap_token_axis(self, heads: mx.array) -> mx.array:
        """Convert between the model's layout of heads and `[tokens, heads, 1, size]`."""
        return heads if self.layout.packed else heads.swapaxes(0, 2)


def merge_splits(sums: mx.array, stats: mx.array, dtype: mx.Dtype, *sinks: mx.array) -> mx.array:
    """Combine the partial results of split-K attention, `[tokens, heads, 1, size, splits]`."""
    *shape, num_splits = sums.shape
    num_tokens, num_heads, _, value_size = shape
    kernel = _merge_kernel(dtype, num_heads, value_size, bool(sinks), num_splits > _FEW_SPLITS)
    grid = num_tokens * num_heads, 1, 1
    return kernel([sums, stats, *sinks], [shape], [dtype], [num_splits], grid)[0]


def _tiling(layer: LayerCacheSpec, num_queries: int) -> _Tiling:
    """Choose a tiling for sequences with up to `num_queries` queries for each KV head."""
    max_stages = 2 if layer.quantization else 3  # a third stage of quantized tiles gains nothing
    stages = min((_SHARED_BYTES - _dequantized_tile_bytes(layer)) // _tile_bytes(layer), max_stages)
    if num_queries > 32 and min(layer.keys.size, layer.values.size) > _WIDEST_PART:
        return _Tiling(1, 8, 1)
    if num_queries <= 32 or stages < 2:
        return _Tiling()
    return _Tiling(2 if layer.keys.size + layer.values.size <= 128 else 1, 4, stages)


def _tile_bytes(layer: LayerCacheSpec) -> int:
    """Return the size of a tile: the keys and values of 32 tokens, for one head."""
    return 32 * layer.token_bytes // layer.keys.number


def _dequantized_tile_bytes(layer: LayerCacheSpec) -> int:
    """Return the shared memory for one dequantized tile, or 0 if the cache is not quantized."""
    return _tile_bytes(replace(layer, quantization=None)) if layer.quantization else 0


def _num_value_parts(layer: LayerCacheSpec) -> int:
    """Count the parts into which a value head is cut to fit a warp's registers."""
    return -(-layer.values.size // _WIDEST_PART)


def pages_type(layer: LayerCacheSpec) -> str:
    """Return the C++ type in pages.cuh that describes this layer's pages."""
    num_heads, key_size, dtype = layer.keys
    group_size, bits = layer.quantization or (32, 16)
    value_size = layer.values.size
    return f"Pages<{is_bf16(dtype)}, {num_heads}, {key_size}, {value_size}, {bits}, {group_size}>"


@cache
def _append_kernel(layer: LayerCacheSpec) -> Kernel:
    body = f"{pages_type(layer)}::append(k, v, (Row*)table, layer);"
    threads = max(layer.keys.size, layer.values.size)
    return Kernel("rows pages", ["k", "v", "table", "stored"], ["layer"], threads, body, early=True)


@cache
def _attend_kernel(
    layer: LayerCacheSpec,
    gqa_ratio: int,
    tiling: _Tiling,
    scale: float,
    has_sinks: bool,
    sees_ahead: bool = False,
) -> Kernel:
    stack, warps, stages = tiling
    num_parts = _num_value_parts(layer)
    options = f"{gqa_ratio}, {stack}, {num_parts}, {warps}, {stages}, {int(sees_ahead)}"
    body = f"""attend<{pages_type(layer)}, {options}>(
        q, {"sinks" if has_sinks else "nullptr"}, out, (float*)stats, (Row*)table, layer, splits,
        teams, {{latest, {layer.pool.keep}}}, {float(scale)!r}f, {layer.soft_cap or 0.0!r}f);"""
    arrays = ["q", "stored", "table", *(["sinks"] if has_sinks else []), "out", "stats"]
    scalars = ["layer", "splits", "teams", "latest"]
    scratch_bytes = warps * _SCORE_BYTES if tiling.mates > 1 else _dequantized_tile_bytes(layer)
    shared_bytes = stages * _tile_bytes(layer) + scratch_bytes if stages else 0
    return Kernel(
        "rows pages attention", arrays, scalars, 32 * warps, body, shared_bytes, early=True
    )


@cache
def _merge_kernel(
    dtype: mx.Dtype, num_heads: int, value_size: int, has_sinks: bool, has_many_splits: bool
) -> Kernel:
    """Instantiate the kernel that combines the partial results of split-K attention."""
    threads, max_splits = (1024, MAX_SPLITS) if has_many_splits else (256, _FEW_SPLITS)
    body = f"""merge<{is_bf16(dtype)}, {num_heads}, {value_size}, {threads}, {max_splits}>(
        (Floats*)sums, (Two*)stats, {"sinks" if has_sinks else "nullptr"}, out, splits);"""
    arrays = ["sums", "stats", *(["sinks"] if has_sinks else []), "out"]
    return Kernel("rows pages attention", arrays, ["splits"], threads, body)
