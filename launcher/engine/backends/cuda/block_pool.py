"""Blocks that kernels reach by address and write in place.

So a block is never read by the host, which would move it, and it is freed only while no step is in
flight.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.model.backend import Blocks, Declined, LayerCache
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.protocol.scheduler_output import NULL_BLOCK

_DIRECTORIES = 4  # passes of one step may be in flight together
_DIRECTORY_ENTRIES = 8192

_ADDRESS = Kernel("rows", ["array", "out"], [], 1, "*(void**)out = array;")


class _Placed(NamedTuple):
    array: mx.array
    address: int


class BlockPool(ABC):
    uses_kernels = True

    def __init__(self, layers: Sequence[LayerCacheSpec]) -> None:
        self.layer, self._layers = layers[0], len(layers)
        self._words = len(layers) * self.layer_bytes // 4
        self._blocks: dict[int, _Placed] = {}
        self._directories: dict[tuple[Blocks, ...], _Placed] = {}  # the addresses of rows' blocks

    @staticmethod
    @abstractmethod
    def decline(layer: LayerCacheSpec) -> Declined | None: ...

    @property
    @abstractmethod
    def layer_bytes(self) -> int:
        """Of one block."""

    @abstractmethod
    def layer_cache(self, layout: ForwardBatch, table: mx.array, index: int) -> LayerCache: ...

    def allocate(self, blocks: Blocks) -> None:
        new = [block for block in blocks if block != NULL_BLOCK and block not in self._blocks]
        placed = _place([mx.zeros(self._words, mx.uint32) for _ in new])
        self._blocks.update(zip(new, placed, strict=True))

    def free(self, blocks: Collection[int]) -> None:
        self._directories.clear()
        for block in blocks:
            self._blocks.pop(block, None)

    def save(self, block: int) -> Iterator[mx.array]:
        yield self._blocks[block].array * 1

    def restore(self, block: int, saved: Iterable[mx.array]) -> None:
        self.free([block])
        (self._blocks[block],) = _place(list(saved))

    def build_metadata(self, layout: ForwardBatch, blocks: Sequence[Blocks]) -> Any:
        """The Rows of rows.cuh. Their size depends on their number alone, as a replay needs."""
        sizes, tokens = np.array([len(own) for own in blocks]), np.maximum(layout.query_lens, 1)
        lists = self._directory(tuple(blocks)).address + 8 * (sizes.cumsum() - sizes)
        return np.column_stack(
            [tokens.cumsum() - tokens, layout.query_lens, layout.context_lens, lists]
        ).ravel()

    def layer_caches(self, layout: ForwardBatch, located: Any) -> list[LayerCache]:
        table = located if isinstance(located, mx.array) else mx.array(located)
        return [self.layer_cache(layout, table, index) for index in range(self._layers)]

    def _directory(self, rows: tuple[Blocks, ...]) -> _Placed:
        directory = self._directories.pop(rows, None)
        if directory is None:
            addresses = [
                0 if b == NULL_BLOCK else self._blocks[b].address for own in rows for b in own
            ]
            # MLX keeps small arrays, and those that the host makes, where kernels read them slowly.
            padding = -len(addresses) % _DIRECTORY_ENTRIES or _DIRECTORY_ENTRIES
            (directory,) = _place([mx.pad(mx.array(addresses, mx.int64), (0, padding))])
        self._directories[rows] = directory
        if len(self._directories) > _DIRECTORIES:
            del self._directories[next(iter(self._directories))]
        return directory


def _place(arrays: list[mx.array]) -> list[_Placed]:
    if not arrays:
        return []
    found = [_ADDRESS([array], [(1,)], [mx.int64], [], (1, 1, 1))[0] for array in arrays]
    return list(map(_Placed, arrays, mx.concatenate(found).tolist()))
