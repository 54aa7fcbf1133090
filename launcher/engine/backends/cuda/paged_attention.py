"""Attention over pages of KV, for all rows at once and whatever their lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda import device
from launcher.engine.backends.cuda.block_pool import BlockPool
from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.model.backend import Blocks, Declined, LayerCache
from launcher.engine.model.cache_adapters import AttentionView, CausalMaskSpec
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.memory.model_spec import PAGE_TOKENS

_HEAD_SIZES = (32, 64, 96, 128, 160, 192, 224, 256, 512)
_WIDEST_PART = 256  # of a value, that a warp's registers hold
_FEW_SPLITS = 64  # more are merged by a larger block
_SHARED_BYTES = 99 * 1024  # the most that a GB10 gives a block
_SCORE_BYTES = 16 * 32 * 4  # of a warp's queries and a tile's keys
_BUSY_WARPS = 8  # keys are split until each multiprocessor has so many, which saturates memory
_LEAST_DECODE_SPLITS, _MOST_SPLITS = 8, 256  # the least keeps one long row from holding up a batch
_EVERYTHING = 2**30


class _Tiling(NamedTuple):
    """As `attend` in attention.cuh takes them."""

    stack: int = 1
    warps: int = 4
    stages: int = 0

    @property
    def mates(self) -> int:
        return 2 if self.stages == 1 else 1

    @property
    def team(self) -> int:
        return self.warps if self.stages else 1

    @property
    def queries(self) -> int:
        return 16 * self.stack * self.team // self.mates


class PagedStore(BlockPool):
    @property
    def layer_bytes(self) -> int:
        return self.layer.token_bytes * PAGE_TOKENS

    @staticmethod
    def decline(layer: LayerCacheSpec) -> Declined | None:
        keys, values, quantization = layer.keys, layer.values, layer.quantization
        if keys.dtype != values.dtype or keys.dtype.size != 2:
            return Declined("its keys and values are not of one 16-bit type")
        if keys.number != values.number or not {keys.size, values.size} <= {*_HEAD_SIZES}:
            return Declined(f"its heads are not of a size among {_HEAD_SIZES}")
        if quantization and any(each.size * quantization.bits % 128 for each in (keys, values)):
            return Declined("a quantized head is no whole number of 16 bytes")
        return None

    def build_metadata(self, layout: ForwardBatch, blocks: Sequence[Blocks]) -> Any:
        for past, count, own in zip(layout.context_lens, layout.query_lens, blocks, strict=True):
            if past + count > len(own) * PAGE_TOKENS:
                raise IndexError("a row would write past its pages")
        return super().build_metadata(layout, blocks)

    def layer_cache(self, layout: ForwardBatch, table: mx.array, index: int) -> LayerCache:
        view = PagedView(layout, table, self.layer, index)
        return LayerCache(view, written=view.writes.copy)


@dataclass(eq=False)
class PagedView(AttentionView):
    layout: ForwardBatch
    table: mx.array
    layer: LayerCacheSpec
    index: int
    writes: list[mx.array] = field(default_factory=list)

    def write(self, keys: mx.array, values: mx.array) -> mx.array:
        """The result is only there to make attention wait for the stores."""
        counts, dtype = self.layout.query_lens, self.layer.keys.dtype
        inputs = [*(self._by_token(array).astype(dtype) for array in (keys, values)), self.table]
        blocks = max(counts), self.layer.keys.number, len(counts)
        self.writes += _append_kernel(self.layer)(inputs, [(4,)], [mx.int32], [self.index], blocks)
        return self.writes[-1]

    def attend(
        self,
        written: mx.array,
        q: mx.array,
        scale: float,
        mask: CausalMaskSpec | None,
        sinks: mx.array | None,
    ) -> mx.array:
        layer, counts, dtype = self.layer, self.layout.query_lens, self.layer.keys.dtype
        queries = self._by_token(q).astype(dtype)
        tokens, heads = queries.shape[:2]
        group, size = heads // layer.keys.number, layer.values.size
        tiling = _tiling(layer, max(counts) * group)
        teams = [-(-count * group // tiling.queries) for count in counts]
        across = layer.keys.number * _parts(layer) // tiling.mates
        least = _LEAST_DECODE_SPLITS if max(counts) * group <= 16 or self.layout.decodes else 1
        warps = _BUSY_WARPS * device.current().multiprocessors
        busy = warps // (sum(teams) * tiling.team * across)
        splits = min(max(busy, least), _MOST_SPLITS)
        latest = layer.pool.latest((mask.window if mask else None) or _EVERYTHING)

        given = [] if sinks is None else [sinks.astype(dtype)]
        shape = tokens, heads, 1, size
        out, stats = _attend_kernel(layer, group, tiling, scale, bool(given))(
            [queries, written, self.table, *given],
            [shape, (1,)] if splits == 1 else [(*shape, splits), (tokens, heads, splits, 2)],
            [dtype if splits == 1 else mx.float32, mx.float32],
            [self.index, splits, max(teams), latest],
            (-(-max(teams) * tiling.team * splits // tiling.warps), across, len(counts)),
        )
        if splits > 1:
            merge = _merge_kernel(dtype, heads, size, bool(given), splits > _FEW_SPLITS)
            (out,) = merge([out, stats, *given], [shape], [dtype], [splits], (tokens * heads, 1, 1))
        return self._by_token(out).astype(q.dtype)

    def _by_token(self, heads: mx.array) -> mx.array:
        """Between the layout's form and `[tokens, heads, 1, size]`."""
        return heads if self.layout.packed else heads.swapaxes(0, 2)


def _tiling(layer: LayerCacheSpec, queries: int) -> _Tiling:
    most = 2 if layer.quantization else 3  # a third stage of quantized tiles gains nothing
    stages = min((_SHARED_BYTES - _expanded_bytes(layer)) // _tile_bytes(layer), most)
    if queries > 32 and min(layer.keys.size, layer.values.size) > _WIDEST_PART:
        return _Tiling(1, 8, 1)
    if queries <= 32 or stages < 2:
        return _Tiling()
    return _Tiling(2 if layer.keys.size + layer.values.size <= 128 else 1, 4, stages)


def _tile_bytes(layer: LayerCacheSpec) -> int:
    return 32 * layer.token_bytes // layer.keys.number


def _expanded_bytes(layer: LayerCacheSpec) -> int:
    return _tile_bytes(replace(layer, quantization=None)) if layer.quantization else 0


def _parts(layer: LayerCacheSpec) -> int:
    return -(-layer.values.size // _WIDEST_PART)


def _pages(layer: LayerCacheSpec) -> str:
    (heads, key_size, dtype), (group, bits) = layer.keys, layer.quantization or (32, 16)
    return f"Pages<{is_bf16(dtype)}, {heads}, {key_size}, {layer.values.size}, {bits}, {group}>"


@cache
def _append_kernel(layer: LayerCacheSpec) -> Kernel:
    body = f"{_pages(layer)}::append(k, v, (Row*)table, layer);"
    threads = max(layer.keys.size, layer.values.size)
    return Kernel("rows pages", ["k", "v", "table", "stored"], ["layer"], threads, body, early=True)


@cache
def _attend_kernel(
    layer: LayerCacheSpec, group: int, tiling: _Tiling, scale: float, sinks: bool
) -> Kernel:
    stack, warps, stages = tiling
    body = f"""attend<{_pages(layer)}, {group}, {stack}, {_parts(layer)}, {warps}, {stages}>(
        q, {"sinks" if sinks else "nullptr"}, out, (float*)stats, (Row*)table, layer, splits,
        teams, {{latest, {layer.pool.keep}}}, {float(scale)!r}f, {layer.soft_cap or 0.0!r}f);"""
    arrays = ["q", "stored", "table", *["sinks"] * sinks, "out", "stats"]
    scalars = ["layer", "splits", "teams", "latest"]
    scratch = warps * _SCORE_BYTES if tiling.mates > 1 else _expanded_bytes(layer)
    shared = stages * _tile_bytes(layer) + scratch if stages else 0
    return Kernel("rows pages attention", arrays, scalars, 32 * warps, body, shared, early=True)


@cache
def _merge_kernel(dtype: mx.Dtype, heads: int, size: int, sinks: bool, many: bool) -> Kernel:
    threads, most = (1024, _MOST_SPLITS) if many else (256, _FEW_SPLITS)
    body = f"""merge<{is_bf16(dtype)}, {heads}, {size}, {threads}, {most}>(
        (Floats*)sums, (Two*)stats, {"sinks" if sinks else "nullptr"}, out, splits);"""
    arrays = ["sums", "stats", *["sinks"] * sinks, "out"]
    return Kernel("rows attention", arrays, ["splits"], threads, body)
