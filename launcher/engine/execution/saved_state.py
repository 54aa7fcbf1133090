"""Blocks as bytes, through the stores' `save` and `restore`."""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from launcher.engine.model.runner import ModelRunner
from launcher.engine.scheduling.kv_offload.block_file import SPARE_BYTES, SavedBlock
from launcher.planning.shape import Pool


@dataclass(frozen=True)
class SavedState:
    runner: ModelRunner

    def save(self, pool: Pool, block: int) -> SavedBlock:
        arrays: list[mx.array] = []
        layout = [_pack(list(store.save(block)), arrays) for store in self.runner.stores_of(pool)]
        runs = [array.reshape(-1).view(mx.uint8) for array in arrays]
        staged = mx.concatenate([*runs, mx.zeros(SPARE_BYTES, mx.uint8)])
        mx.eval(staged)
        return SavedBlock(layout, memoryview(staged)[:-SPARE_BYTES])

    def restore(self, pool: Pool, block: int, saved: SavedBlock) -> None:
        staged = mx.array(np.frombuffer(saved.data, np.uint8))
        arrays: list[mx.array] = []
        pieces = _unpack(saved.layout, staged, arrays)
        mx.eval(arrays)
        del staged
        for store, own in zip(self.runner.stores_of(pool), pieces, strict=True):
            store.restore(block, own)


def _pack(piece: Any, arrays: list[mx.array]) -> Any:
    """Its layout. Its arrays are added to `arrays`."""
    if isinstance(piece, mx.array):
        start = sum(array.nbytes for array in arrays)
        arrays.append(piece)
        return {"dtype": str(piece.dtype).rpartition(".")[2], "shape": piece.shape, "start": start}
    if isinstance(piece, ArraysCache):
        return {"cache": _pack(piece.cache, arrays)}
    return None if piece is None else [_pack(each, arrays) for each in piece]


def _unpack(layout: Any, staged: mx.array, arrays: list[mx.array]) -> Any:
    match layout:
        case {"dtype": name, "shape": shape, "start": start}:
            dtype = getattr(mx, name)
            own = mx.contiguous(staged[start : start + math.prod(shape) * dtype.size])
            arrays.append(own.view(dtype).reshape(shape))
            return arrays[-1]
        case {"cache": parts}:
            cache = ArraysCache(len(parts))
            cache.cache = _unpack(parts, staged, arrays)
            return cache
    return None if layout is None else [_unpack(each, staged, arrays) for each in layout]
