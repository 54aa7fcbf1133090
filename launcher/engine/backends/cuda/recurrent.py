"""Recurrent layers that update their state in place: short convolutions, gated delta, Mamba-2."""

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
_SPAN_TOKENS = 32  # tokens that one thread of the convolution takes
_PREFETCH_TOKENS = 8  # tokens that a thread of the convolution loads at once
_PREFETCH_ELEMENTS = 512  # key elements that the scan prefetches


class RecurrentStore(BlockPool):
    """Holds recurrent state, in one block (a slot) for each sequence.

    Each layer's part of a slot is its state matrices, followed by its convolution's history.
    """

    @property
    def recurrence(self) -> Recurrence:
        assert self.layer.recurrence
        return self.layer.recurrence

    @property
    def layer_bytes(self) -> int:
        return self.recurrence.bytes

    @staticmethod
    def decline(layer: LayerCacheSpec) -> Declined | None:
        """Return why the kernels cannot run this layer, or None if they can."""
        if not (recurrence := layer.recurrence):
            return Declined("it is not a convolution, alone or before gated delta or Mamba-2")
        if recurrence.dtype.size != 2 or recurrence.channels % 8 or recurrence.taps > _SPAN_TOKENS:
            return Declined("its convolution is not short and in 16 bits")
        _, rows, columns = recurrence.matrices
        if rows % 4 or columns % 32 or columns > 256:
            return Declined("its state's rows are not of 32 to 256 numbers")
        return None

    def layer_cache(self, forward_batch: ForwardBatch, table: mx.array, index: int) -> LayerCache:
        return LayerCache(_SlotsView(forward_batch, self.recurrence, table, index))


@dataclass(eq=False)
class _SlotsView(RecurrentView):
    """The object that layer number `index` gets as its mlx-lm cache during one forward pass."""

    layout: ForwardBatch
    recurrence: Recurrence
    table: mx.array
    index: int

    def convolve(self, convolution: nn.Module, x: mx.array) -> mx.array:
        """Apply the causal convolution to `x`, and update each sequence's history."""
        query_lens = self.layout.query_lens
        bias = [convolution.bias] if "bias" in convolution else []
        grid = (
            -(-x.shape[-1] // (2 * _THREADS)),
            -(-max(query_lens) // _SPAN_TOKENS),
            len(query_lens),
        )
        inputs = [array.astype(x.dtype) for array in (x, convolution.weight, *bias)]
        kernel = _convolve_kernel(self.recurrence, bool(bias), self.layout.decodes)
        return kernel([*inputs, self.table], [x.shape], [x.dtype], [self.index], grid)[0]

    def scan(self, scan: Scan) -> mx.array:
        """Run the recurrence over the pass's tokens, and update each sequence's state."""
        num_heads, value_size, _ = self.recurrence.matrices
        dtype = self.recurrence.dtype
        inputs = [array.astype(dtype) for array in (scan.q, scan.k, scan.v)]
        inputs += [scan.decay.astype(mx.float32), scan.gain.astype(mx.float32), self.table]
        if chunked_scan.should_use(self.recurrence, self.layout):
            return chunked_scan.scan(self.recurrence, self.layout, inputs, scan.delta, self.index)
        kernel = _scan_kernel(self.recurrence, scan.delta, scan.k.shape[-2], self.layout.decodes)
        grid = -(-num_heads * value_size * 8 // _THREADS), 1, len(self.layout.query_lens)
        return kernel(inputs, [scan.v.shape], [dtype], [self.index], grid)[0]


@cache
def _convolve_kernel(recurrence: Recurrence, has_bias: bool, decodes: bool) -> Kernel:
    template_args = (
        f"{is_bf16(recurrence.dtype)}, {recurrence.channels}, {recurrence.taps}, {_SPAN_TOKENS}"
    )
    body = f"""convolve<{template_args}, {1 if decodes else _PREFETCH_TOKENS}>(
        (pair*)x, (half_bits*)weight, {"(pair*)bias" if has_bias else "nullptr"}, (pair*)out,
        (Row*)table, layer * {recurrence.bytes}ll + {recurrence.matrix_bytes});"""
    arrays = ["x", "weight", *(["bias"] if has_bias else []), "table", "out"]
    return Kernel("rows recurrent", arrays, ["layer"], _THREADS, body, early=True)


@cache
def _scan_kernel(recurrence: Recurrence, delta: bool, num_key_heads: int, decodes: bool) -> Kernel:
    """Instantiate the token-by-token scan: the gated delta rule if `delta`, else Mamba-2."""
    num_heads, value_size, key_size = recurrence.matrices
    prefetch_tokens = 1 if decodes else min(_PREFETCH_ELEMENTS // key_size, 4)
    sizes = f"{num_key_heads}, {num_heads}, {key_size}, {value_size}"
    body = f"""scan<{is_bf16(recurrence.dtype)}, {int(delta)}, {sizes}, {prefetch_tokens}>(
        q, k, (half_bits*)v, (float*)decay, (float*)gain, (half_bits*)out, (Row*)table,
        layer * {recurrence.bytes}ll);"""
    arrays = ["q", "k", "v", "decay", "gain", "table", "out"]
    return Kernel("rows recurrent", arrays, ["layer"], _THREADS, body, early=True)
