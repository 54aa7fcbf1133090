"""Cache blocks that the kernels reach by their addresses, and write in place."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cpu.kernel import Kernel
from launcher.engine.model.backend import Blocks, Declined, LayerCache
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.protocol.scheduler_output import NULL_BLOCK


class Span(NamedTuple):
    """One sequence's part of a pass."""

    first_token: int
    num_tokens: int
    context_len: int
    blocks: Blocks
    is_tentative: bool = False  # the pass leaves its recurrent state as it was


class Call(NamedTuple):
    """A kernel, and its inputs after the table."""

    kernel: Kernel
    inputs: Sequence[mx.array | None]


@dataclass(eq=False)
class Pass:
    """A store's metadata for one pass."""

    spans: Sequence[Span]
    table: mx.array  # a `Sequence` of sequences.h for each span, and then their blocks' addresses
    calls: list[Call] = field(default_factory=list)  # how to run a tentative pass again

    def run(self, kernel: Kernel, *inputs: mx.array | None) -> mx.array:
        """Call a kernel that updates recurrent state."""
        if any(span.is_tentative for span in self.spans):
            self.calls.append(Call(kernel, inputs))
        return kernel(self.table, *inputs)[0]


class BlockPool(ABC):
    """The base of the CPU stores. A block is one array, with one layer's state after another."""

    uses_kernels = True

    def __init__(self, layers: Sequence[LayerCacheSpec]) -> None:
        self.layer = layers[0]
        self._num_layers = len(layers)
        self._arrays: dict[int, mx.array] = {}
        self._addresses = {NULL_BLOCK: 0}

    def __del__(self) -> None:
        if self._arrays:
            mx.synchronize()  # a queued kernel may still write to them

    @staticmethod
    @abstractmethod
    def decline(layer: LayerCacheSpec) -> Declined | None:
        """Return why the kernels cannot run this layer, or None if they can."""

    @property
    @abstractmethod
    def layer_bytes(self) -> int:
        """The bytes that one layer takes in one block."""

    @abstractmethod
    def build_metadata(self, forward_batch: ForwardBatch, block_tables: Sequence[Blocks]) -> Pass:
        """Work out where each sequence of a pass reads and writes."""

    @abstractmethod
    def layer_caches(self, forward_batch: ForwardBatch, metadata: Pass) -> list[LayerCache]:
        """Return each layer's cache for one pass."""

    def allocate(self, blocks: Blocks) -> None:
        for block in blocks:
            if block not in self._addresses:
                self._adopt(block, mx.zeros(self._num_layers * self.layer_bytes, mx.uint8))

    def free(self, blocks: Collection[int]) -> None:
        if own_blocks := self._arrays.keys() & blocks:
            mx.synchronize()
            for block in own_blocks:
                del self._arrays[block], self._addresses[block]

    def save(self, block: int) -> Iterator[mx.array]:
        mx.synchronize()
        yield mx.array(np.asarray(self._arrays[block]))  # copied now, before a kernel changes it

    def restore(self, block: int, saved: Iterable[mx.array]) -> None:
        self.free([block])
        (array,) = saved
        self._adopt(block, array)

    def make_pass(self, spans: Sequence[Span]) -> Pass:
        fields: list[int] = []
        addresses: list[int] = []
        for first_token, num_tokens, context_len, blocks, is_tentative in spans:
            first_block = len(Span._fields) * len(spans) + len(addresses)
            fields += [first_token, num_tokens, context_len, first_block, is_tentative]
            addresses += [self._addresses[block] for block in blocks]
        return Pass(spans, mx.array(np.array(fields + addresses, np.int64)))

    def _adopt(self, block: int, array: mx.array) -> None:
        self._arrays[block] = array
        self._addresses[block] = np.asarray(array).ctypes.data


def spans_of(forward_batch: ForwardBatch, block_tables: Sequence[Blocks]) -> list[Span]:
    """Return the span of each sequence in a pass."""
    return list(
        map(
            Span,
            forward_batch.query_start_loc,
            forward_batch.query_lens,
            forward_batch.context_lens,
            block_tables,
        )
    )
