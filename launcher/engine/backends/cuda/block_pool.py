"""Cache blocks that kernels reach by their device addresses and write in place.

The addresses must stay valid. So the host never reads a block, which would make MLX move it, and a
block is freed only while no step is in flight.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda import context
from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.model.backend import Blocks, Declined, LayerCache
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.protocol.scheduler_output import NULL_BLOCK

# A directory is a device array with the addresses of a batch's blocks, sequence after sequence.
_MAX_DIRECTORIES = 4  # several are kept, since the passes of one step may be in flight together
_DIRECTORY_ENTRIES = 8192  # a directory is padded to a multiple of this

# In the 64-bit words of a `Row` of rows.cuh: the index of `past`, and the size.
PAST_WORD = 2
ROW_WORDS = 4

_ADDRESS = Kernel("rows", ["array", "out"], [], 1, "*(void**)out = array;")


class AddressedArray(NamedTuple):
    array: mx.array
    address: int


class BlockPool(ABC):
    """The base of the CUDA stores. It implements `KVCachePool` with one array for each block.

    A block holds the state of all the store's layers, one layer after another.
    """

    uses_kernels = True

    def __init__(self, layers: Sequence[LayerCacheSpec]) -> None:
        self.layer = layers[0]
        self._num_layers = len(layers)
        self._words_per_block = len(layers) * self.layer_bytes // 4
        self._blocks: dict[int, AddressedArray] = {}
        self._directories: dict[tuple[Blocks, ...], AddressedArray] = {}  # least recent first

    @staticmethod
    @abstractmethod
    def decline(layer: LayerCacheSpec) -> Declined | None:
        """Return why the kernels cannot run this layer, or None if they can."""

    @property
    @abstractmethod
    def layer_bytes(self) -> int:
        """The bytes that one layer takes in one block."""

    @abstractmethod
    def layer_cache(self, forward_batch: ForwardBatch, table: mx.array, index: int) -> LayerCache:
        """Return the cache of layer number `index`. `table` is the metadata, on the device."""

    def allocate(self, blocks: Blocks) -> None:
        new_blocks = [
            block for block in blocks if block != NULL_BLOCK and block not in self._blocks
        ]
        arrays = with_addresses([mx.zeros(self._words_per_block, mx.uint32) for _ in new_blocks])
        self._blocks.update(zip(new_blocks, arrays, strict=True))

    def free(self, blocks: Collection[int]) -> None:
        self._directories.clear()
        for block in blocks:
            self._blocks.pop(block, None)

    def save(self, block: int) -> Iterator[mx.array]:
        yield self._blocks[block].array * 1  # a copy, since kernels write the block in place

    def restore(self, block: int, saved: Iterable[mx.array]) -> None:
        self.free([block])
        (self._blocks[block],) = with_addresses(list(saved))

    def make_buffer(self, num_bytes: int) -> memoryview:
        return context.page_locked_buffer(num_bytes).data

    def load(self, block: int, data: memoryview) -> None:
        array, address = self._blocks[block]
        if len(data) != array.nbytes:
            raise ValueError(f"A saved block has {len(data)} bytes, not {array.nbytes}.")
        context.copy_to_device(np.frombuffer(data, np.uint8), address)

    def build_metadata(self, forward_batch: ForwardBatch, block_tables: Sequence[Blocks]) -> Any:
        """Return one `Row` of rows.cuh for each sequence, as a flat array.

        The size depends only on the number of sequences, as a CUDA graph requires.
        """
        # Rows of one sequence share a table, so the number of draft tokens changes no directory.
        distinct_tables = tuple(dict.fromkeys(block_tables))
        starts = accumulate(map(len, distinct_tables), initial=0)
        start_of = dict(zip(distinct_tables, starts, strict=False))
        directory = self._directory(distinct_tables)
        rows = zip(forward_batch.query_lens, forward_batch.context_lens, block_tables, strict=True)
        words: list[int] = []
        first_token = 0
        for query_len, context_len, table in rows:
            words += first_token, query_len, context_len, directory.address + 8 * start_of[table]
            first_token += query_len or 1  # padding takes one token too
        return np.array(words, np.int64)

    def layer_caches(self, forward_batch: ForwardBatch, metadata: Any) -> list[LayerCache]:
        table = metadata if isinstance(metadata, mx.array) else mx.array(metadata)
        return [self.layer_cache(forward_batch, table, index) for index in range(self._num_layers)]

    def _directory(self, block_tables: tuple[Blocks, ...]) -> AddressedArray:
        """Return the directory of these block tables, uploading it unless it is cached."""
        directory = self._directories.pop(block_tables, None)
        if directory is None:
            addresses = [
                0 if block == NULL_BLOCK else self._blocks[block].address
                for block_table in block_tables
                for block in block_table
            ]
            # MLX keeps small arrays, and arrays made by the host, in memory that kernels read
            # slowly. Padding makes a large copy on the device.
            padding = -len(addresses) % _DIRECTORY_ENTRIES or _DIRECTORY_ENTRIES
            (directory,) = with_addresses([mx.pad(mx.array(addresses, mx.int64), (0, padding))])
        self._directories[block_tables] = directory
        if len(self._directories) > _MAX_DIRECTORIES:
            del self._directories[next(iter(self._directories))]
        return directory


def with_addresses(arrays: list[mx.array]) -> list[AddressedArray]:
    """Pair each array with its device address, which a kernel reports."""
    if not arrays:
        return []
    addresses = [_ADDRESS([array], [(1,)], [mx.int64], [], (1, 1, 1))[0] for array in arrays]
    return list(map(AddressedArray, arrays, mx.concatenate(addresses).tolist()))
