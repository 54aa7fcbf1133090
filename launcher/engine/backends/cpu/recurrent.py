"""Recurrent layers on the kernels of recurrent.h, which update their state in place."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cpu.block_pool import BlockPool, Pass, Span, spans_of
from launcher.engine.backends.cpu.kernel import FLOAT_TYPES, Kernel, kernel_for
from launcher.engine.model.backend import Blocks, Declined, LayerCache
from launcher.engine.model.cache_specs import LayerCacheSpec, Recurrence
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patches.ssm import RecurrentView, Scan

_MAX_TAPS = 32
_MAX_STATE_SIZE = 256


class CpuSlotStore(BlockPool):
    """Holds recurrent state, in one block (a slot) for each sequence.

    Each layer's part of a slot is its state matrices, followed by its convolution's history. A
    sequence with draft tokens leaves its slot unchanged. `commit` then runs the convolution and the
    scan again, on the saved inputs of the tokens that stay.
    """

    def __init__(self, layers: Sequence[LayerCacheSpec]) -> None:
        super().__init__(layers)
        self._pending: dict[int, tuple[Pass, int]] = {}  # by slot, with its number of draft tokens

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
        if recurrence.dtype not in FLOAT_TYPES or recurrence.taps > _MAX_TAPS:
            return Declined("its convolution is not short")
        _, rows, columns = recurrence.matrices
        if rows % 16 or columns % 4 or max(rows, columns) > _MAX_STATE_SIZE:
            return Declined(f"its state is not of 16 to {_MAX_STATE_SIZE} rows and columns")
        return None

    def commit(self, num_accepted: Mapping[int, int]) -> None:
        self._apply_pending(num_accepted, num_accepted)

    def free(self, blocks: Collection[int]) -> None:
        for slot in blocks:
            self._pending.pop(slot, None)
        super().free(blocks)

    def save(self, block: int) -> Iterator[mx.array]:
        self._apply_pending([block], {})
        return super().save(block)

    def build_metadata(self, forward_batch: ForwardBatch, block_tables: Sequence[Blocks]) -> Pass:
        slots = [slot for (slot,) in block_tables]
        self._apply_pending(slots, {})
        spans = spans_of(forward_batch, block_tables)
        counts = forward_batch.num_draft_tokens if forward_batch.verifies else ()
        drafts = {slot: count for slot, count in zip(slots, counts, strict=False) if count}
        spans = [span._replace(is_tentative=span.blocks[0] in drafts) for span in spans]
        this_pass = self.make_pass(spans)
        self._pending |= {slot: (this_pass, count) for slot, count in drafts.items()}
        return this_pass

    def layer_caches(self, forward_batch: ForwardBatch, metadata: Pass) -> list[LayerCache]:
        offsets = range(0, self._num_layers * self.layer_bytes, self.layer_bytes)
        return [
            LayerCache(_SlotsView(forward_batch, self.recurrence, metadata, offset))
            for offset in offsets
        ]

    def _apply_pending(self, slots: Iterable[int], num_accepted: Mapping[int, int]) -> None:
        """Give these slots the tokens of their last pass, except the rejected draft tokens."""
        num_rejected: dict[Pass, dict[int, int]] = {}
        for slot in self._pending.keys() & slots:
            last_pass, num_draft_tokens = self._pending.pop(slot)
            count = num_draft_tokens - num_accepted.get(slot, num_draft_tokens)
            num_rejected.setdefault(last_pass, {})[slot] = count
        for last_pass, counts in num_rejected.items():
            spans = [
                Span(span.first_token, span.num_tokens - counts[span.blocks[0]], 0, span.blocks)
                if span.blocks[0] in counts
                else Span(0, 0, 0, ())
                for span in last_pass.spans
            ]
            table = self.make_pass(spans).table
            mx.eval([kernel(table, *inputs) for kernel, inputs in last_pass.calls])


@dataclass(eq=False)
class _SlotsView(RecurrentView):
    """The object that one layer gets as its mlx-lm cache during one forward pass."""

    layout: ForwardBatch
    recurrence: Recurrence
    this_pass: Pass
    offset_bytes: int  # of the layer's state in a slot

    def convolve(self, convolution: nn.Module, x: mx.array) -> mx.array:
        taps, channels, dtype, *_ = self.recurrence
        offset_bytes = self.offset_bytes + self.recurrence.matrix_bytes
        kernel = self._kernel("convolve", offset_bytes, (channels, taps), x.shape)
        arrays = x, convolution.weight, convolution.get("bias")
        inputs = (None if array is None else array.astype(dtype) for array in arrays)
        return self.this_pass.run(kernel, *inputs)

    def scan(self, scan: Scan) -> mx.array:
        sizes = *self.recurrence.matrices, scan.k.shape[-2], scan.delta
        return self.this_pass.run(
            self._kernel("scan", self.offset_bytes, sizes, scan.v.shape),
            *(array.astype(self.recurrence.dtype) for array in (scan.q, scan.k, scan.v)),
            *(array.astype(mx.float32) for array in (scan.decay, scan.gain)),
        )

    def _kernel(
        self, name: str, offset_bytes: int, sizes: tuple[int, ...], shape: tuple[int, ...]
    ) -> Kernel:
        dtype = self.recurrence.dtype
        scalars = len(self.this_pass.spans), offset_bytes, FLOAT_TYPES[dtype], *sizes
        return kernel_for(name, scalars, ((shape, dtype),))
