"""Recurrent layers whose state stays in its slot: short convolutions, gated delta and Mamba-2."""

from dataclasses import dataclass
from functools import cache

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda import chunked_scan
from launcher.engine.backends.cuda.block_pool import BlockPool
from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.model.backend import Declined, LayerCache
from launcher.engine.model.cache_specs import LayerCacheSpec, Recurrence
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patches.ssm import RecurrentView, Scan

_THREADS = 128
_SPAN = 32  # tokens that a thread of the convolution takes
_AHEAD_TOKENS = 8  # that it loads at once
_AHEAD_NUMBERS = 512  # of the keys, that the scan loads before it needs them


class RecurrentStore(BlockPool):
    """A layer's part of a slot is its matrices, and then its convolution's history."""

    @property
    def recurrence(self) -> Recurrence:
        assert self.layer.recurrence
        return self.layer.recurrence

    @property
    def layer_bytes(self) -> int:
        return self.recurrence.bytes

    @staticmethod
    def decline(layer: LayerCacheSpec) -> Declined | None:
        if not (recurrence := layer.recurrence):
            return Declined("it is not a convolution, alone or before gated delta or Mamba-2")
        if recurrence.dtype.size != 2 or recurrence.channels % 8 or recurrence.taps > _SPAN:
            return Declined("its convolution is not short and in 16 bits")
        _, rows, columns = recurrence.matrices
        if rows % 4 or columns % 32 or columns > 256:
            return Declined("its state's rows are not of 32 to 256 numbers")
        return None

    def layer_cache(self, layout: ForwardBatch, table: mx.array, index: int) -> LayerCache:
        return LayerCache(_SlotsView(layout, self.recurrence, table, index))


@dataclass(eq=False)
class _SlotsView(RecurrentView):
    layout: ForwardBatch
    recurrence: Recurrence
    table: mx.array
    index: int

    def convolve(self, convolution: nn.Module, x: mx.array) -> mx.array:
        counts, bias = self.layout.query_lens, [convolution.bias] if "bias" in convolution else []
        blocks = -(-x.shape[-1] // (2 * _THREADS)), -(-max(counts) // _SPAN), len(counts)
        inputs = [array.astype(x.dtype) for array in (x, convolution.weight, *bias)]
        kernel = _convolve_kernel(self.recurrence, bool(bias), self.layout.decodes)
        return kernel([*inputs, self.table], [x.shape], [x.dtype], [self.index], blocks)[0]

    def scan(self, scan: Scan) -> mx.array:
        (heads, rows, _), dtype = self.recurrence.matrices, self.recurrence.dtype
        inputs = [array.astype(dtype) for array in (scan.q, scan.k, scan.v)]
        inputs += [scan.decay.astype(mx.float32), scan.gain.astype(mx.float32), self.table]
        if chunked_scan.suits(self.recurrence, self.layout):
            return chunked_scan.scan(self.recurrence, self.layout, inputs, scan.delta, self.index)
        kernel = _scan_kernel(self.recurrence, scan.delta, scan.k.shape[-2], self.layout.decodes)
        blocks = -(-heads * rows * 8 // _THREADS), 1, len(self.layout.query_lens)
        return kernel(inputs, [scan.v.shape], [dtype], [self.index], blocks)[0]


@cache
def _convolve_kernel(recurrence: Recurrence, bias: bool, decodes: bool) -> Kernel:
    form = f"{is_bf16(recurrence.dtype)}, {recurrence.channels}, {recurrence.taps}, {_SPAN}"
    body = f"""convolve<{form}, {1 if decodes else _AHEAD_TOKENS}>(
        (pair*)x, (half_bits*)weight, {"(pair*)bias" if bias else "nullptr"}, (pair*)out,
        (Row*)table, layer * {recurrence.bytes}ll + {recurrence.matrix_bytes});"""
    arrays = ["x", "weight", *["bias"] * bias, "table", "out"]
    return Kernel("rows recurrent", arrays, ["layer"], _THREADS, body, early=True)


@cache
def _scan_kernel(recurrence: Recurrence, delta: bool, key_heads: int, decodes: bool) -> Kernel:
    heads, rows, columns = recurrence.matrices
    ahead = 1 if decodes else min(_AHEAD_NUMBERS // columns, 4)
    form = f"{is_bf16(recurrence.dtype)}, {int(delta)}, {key_heads}, {heads}, {columns}, {rows}"
    body = f"""scan<{form}, {ahead}>(
        q, k, (half_bits*)v, (float*)decay, (float*)gain, (half_bits*)out, (Row*)table,
        layer * {recurrence.bytes}ll);"""
    arrays = ["q", "k", "v", "decay", "gain", "table", "out"]
    return Kernel("rows recurrent", arrays, ["layer"], _THREADS, body, early=True)
