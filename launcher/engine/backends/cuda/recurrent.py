"""Recurrent layers that update their state in place: short convolutions, gated delta, Mamba-2."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.backends.cuda import chunked_scan
from launcher.engine.backends.cuda.block_pool import BlockPool
from launcher.engine.backends.cuda.draft_log import DraftLog, Entries
from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.model.backend import Blocks, Declined, LayerCache
from launcher.engine.model.cache_specs import LayerCacheSpec, Recurrence
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patches.ssm import RecurrentView, Scan

_THREADS = 128
_SPAN_TOKENS = 32  # tokens that one thread of the convolution takes
_PREFETCH_TOKENS = 8  # tokens that a thread of the convolution loads at once
_PREFETCH_ELEMENTS = 512  # key elements that the scan prefetches
_MANY_ROWS = 12  # from which a thread of the scan takes four rows of the state, not two
_CONTINUES = -1  # the `Row.count` of a token that the row before it takes


class RecurrentStore(BlockPool):
    """Holds recurrent state, in one block (a slot) for each sequence.

    Each layer's part of a slot is its state matrices, followed by its convolution's history.
    Accepted draft tokens may still wait in the `DraftLog`.
    """

    def __init__(self, layers: Sequence[LayerCacheSpec]) -> None:
        super().__init__(layers)
        self._log = DraftLog(len(layers) * self.recurrence.update_bytes)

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

    def commit(self, num_accepted: Mapping[int, int]) -> None:
        self._log.commit(num_accepted)

    def free(self, blocks: Collection[int]) -> None:
        self._log.take(blocks)
        super().free(blocks)

    def save(self, block: int) -> Iterator[mx.array]:
        self._apply_logged([block])
        return super().save(block)

    def build_metadata(self, forward_batch: ForwardBatch, block_tables: Sequence[Blocks]) -> Any:
        """Return a `Row` for each row of the batch, followed by a `Drafts` for each.

        A sequence may have a row for each of its tokens. Its first row then takes them all, and the
        others are moved to the end.
        """
        rows = super().build_metadata(forward_batch, block_tables).reshape(len(block_tables), -1)
        query_lens = rows[:, 1]
        first_rows: dict[int, int] = {}  # by slot
        num_draft_tokens: dict[int, int] = {}
        for row, block_table in enumerate(block_tables):
            for slot in block_table:
                first_row = first_rows.setdefault(slot, row)
                if first_row != row:
                    query_lens[first_row] += query_lens[row]
                    query_lens[row] = _CONTINUES
                num_marked = sum(forward_batch.num_draft_tokens[first_row : row + 1])
                if count := min(num_marked, int(query_lens[first_row]) - 1):  # the first is sure
                    num_draft_tokens[slot] = count
        if chunked_scan.should_use(self.recurrence, forward_batch):
            self._apply_logged(first_rows)
        accepted = self._log.take(first_rows)
        if num_draft_tokens:
            assert query_lens.max() <= _SPAN_TOKENS
            self._apply_logged(list(self._log.pending))  # their buffer would be overwritten next
            self._log.allocate(num_draft_tokens)
        drafts = np.zeros((len(rows), 5), np.int64)
        for slot, row in first_rows.items():
            drafts[row] = self._drafts(accepted.get(slot), self._log.pending.get(slot))
        order = np.argsort(query_lens == _CONTINUES, kind="stable")
        return np.concatenate([rows[order].ravel(), drafts[order].ravel()])

    def layer_cache(self, forward_batch: ForwardBatch, table: mx.array, index: int) -> LayerCache:
        return LayerCache(SlotsView(forward_batch, self.recurrence, table, index))

    def _drafts(self, accepted: Entries | None, saved: Entries | None = None) -> list[int]:
        """Return the fields of a `Drafts` of recurrent.cuh."""
        return [*(accepted or Entries()), *(saved or Entries()), self._log.entry_bytes]

    def _apply_logged(self, slots: Collection[int]) -> None:
        """Apply these slots' logged tokens now, for a reader that does not know the log."""
        if not (accepted := self._log.take(slots)):
            return
        addresses = mx.array([self._blocks[slot].address for slot in accepted], mx.int64)
        drafts = mx.array([self._drafts(entries) for entries in accepted.values()], mx.int64)
        num_heads, value_size, _ = self.recurrence.matrices
        num_threads = max(8 * num_heads * value_size, self.recurrence.channels // 2)
        grid = -(-num_threads // _THREADS), self._num_layers, len(accepted)
        mx.eval(_apply_kernel(self.recurrence)([addresses, drafts], [(1,)], [mx.int32], [], grid))


@dataclass(eq=False)
class SlotsView(RecurrentView):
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
        # In a batch, even a row of one token may take the rows that follow it.
        kernel = _convolve_kernel(self.recurrence, bool(bias), sum(query_lens) == 1)
        return kernel([*inputs, self.table], [x.shape], [x.dtype], [self.index], grid)[0]

    def scan(self, scan: Scan) -> mx.array:
        """Run the recurrence over the pass's tokens, and update each sequence's state."""
        num_heads, value_size, _ = self.recurrence.matrices
        dtype = self.recurrence.dtype
        inputs = [array.astype(dtype) for array in (scan.q, scan.k, scan.v)]
        inputs += [scan.decay.astype(mx.float32), scan.gain.astype(mx.float32), self.table]
        if chunked_scan.should_use(self.recurrence, self.layout):
            return chunked_scan.scan(self.recurrence, self.layout, inputs, scan.delta, self.index)
        num_rows = len(self.layout.query_lens)
        stack = _rows_per_thread(self.recurrence, num_rows) if self.layout.decodes else 1
        kernel = _scan_kernel(
            self.recurrence, scan.delta, scan.k.shape[-2], stack, self.layout.decodes
        )
        grid = -(-num_heads * value_size * 8 // (stack * kernel.threads)), 1, num_rows
        return kernel(inputs, [scan.v.shape], [dtype], [self.index], grid)[0]


def _rows_per_thread(recurrence: Recurrence, num_rows: int) -> int:
    """Choose the rows of the state that a thread of the scan takes, in a batch of `num_rows`.

    More rows share the work on each key and query, but leave fewer threads to fill the GPU.
    """
    _, value_size, key_size = recurrence.matrices
    wanted = 1 if num_rows == 1 else 2 if num_rows < _MANY_ROWS or key_size > 128 else 4
    return math.gcd(wanted, value_size // 4)  # a warp's rows must all exist, or none


@cache
def _convolve_kernel(recurrence: Recurrence, has_bias: bool, is_one_token: bool) -> Kernel:
    template_args = (
        f"{is_bf16(recurrence.dtype)}, {recurrence.channels}, {recurrence.taps}, {_SPAN_TOKENS}"
    )
    body = f"""convolve<{template_args}, {1 if is_one_token else _PREFETCH_TOKENS}>(
        (pair*)x, (half_bits*)weight, {"(pair*)bias" if has_bias else "nullptr"}, (pair*)out,
        (Row*)table, layer * {recurrence.bytes}ll + {recurrence.matrix_bytes},
        layer * {recurrence.update_bytes} + {recurrence.scan_update_bytes});"""
    arrays = ["x", "weight", *(["bias"] if has_bias else []), "table", "out"]
    return Kernel("rows recurrent", arrays, ["layer"], _THREADS, body, early=True)


@cache
def _scan_kernel(
    recurrence: Recurrence, delta: bool, num_key_heads: int, stack: int, decodes: bool
) -> Kernel:
    """Instantiate the token-by-token scan: the gated delta rule if `delta`, else Mamba-2."""
    num_heads, value_size, key_size = recurrence.matrices
    prefetch_tokens = 1 if decodes else min(_PREFETCH_ELEMENTS // key_size, 4)
    sizes = f"{num_key_heads}, {num_heads}, {key_size}, {value_size}, {stack}, {prefetch_tokens}"
    body = f"""scan<{is_bf16(recurrence.dtype)}, {int(delta)}, {sizes}>(
        q, k, (half_bits*)v, (float*)decay, (float*)gain, (half_bits*)out, (Row*)table,
        layer * {recurrence.bytes}ll, layer * {recurrence.update_bytes});"""
    arrays = ["q", "k", "v", "decay", "gain", "table", "out"]
    threads = min(2 * _THREADS // stack, _THREADS)
    return Kernel("rows recurrent", arrays, ["layer"], threads, body, early=True)


@cache
def _apply_kernel(recurrence: Recurrence) -> Kernel:
    """Instantiate the kernel that applies accepted draft tokens to every layer of some slots."""
    num_heads, value_size, key_size = recurrence.matrices
    bf16 = is_bf16(recurrence.dtype)
    body = f"""char* state = ((char**)slots)[blockIdx.z] + blockIdx.y * {recurrence.bytes}ll;
        const Drafts own = ((Drafts*)drafts)[blockIdx.z];
        const int entry = blockIdx.y * {recurrence.update_bytes};
        apply_to_history<{recurrence.channels}, {recurrence.taps}>(
          (pair*)(state + {recurrence.matrix_bytes}), own,
          entry + {recurrence.scan_update_bytes});"""
    if num_heads:
        sizes = f"{recurrence.key_heads}, {num_heads}, {key_size}, {value_size}"
        body += f"apply_to_matrices<{bf16}, {sizes}>((Floats*)state, own, entry);"
    return Kernel("rows recurrent", ["slots", "drafts", "unused"], [], _THREADS, body)
