"""Decide which matmuls go to the kernel of few_rows.cuh, and choose its tiling.

The constants were chosen by timing the matmuls of whole layers, one after another, on an H200.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launcher.engine.backends.cuda import device
from launcher.engine.backends.cuda.formats import Format
from launcher.engine.backends.cuda.tiling import MAX_SPLITS
from launcher.settings.sizes import MIB

STAGES = 2  # the pipeline's depth in tiles; a deeper one is slower

# The most warps whose registers fit a multiprocessor, by columns and by a warp's inputs.
_MAX_WARPS = {(1, 512): 16, (1, 256): 24, (2, 512): 12, (2, 256): 16}
# Every multiprocessor reads its part of x before it can begin. By columns, the weights for each
# multiprocessor that repay this.
_MIN_WEIGHTS = {1: 500_000, 2: 800_000}
_BUSY_WARPS = 8  # fewer on a multiprocessor cannot keep up with the memory
_TILE_ROWS = 16  # of weights
_MAX_GROUPS = 8  # quantization groups in a warp's inputs
_MAX_PARTIAL_BYTES = 3 * MIB


class FewRowsTiling(NamedTuple):
    """How a matmul is divided among warps and thread blocks."""

    columns: int  # a block takes 8 x `columns` rows of x
    warp_inputs: int
    warps: int
    splits: int  # the split-K factor
    blocks: int  # for each split

    def shared_bytes(self, weight_format: Format) -> int:
        """Return a block's shared memory: each warp's staged codes, scales and zeros, and sums."""
        row_bytes = self.warp_inputs // 2 + 4 * self.warp_inputs // weight_format.group_size
        return self.warps * _TILE_ROWS * (STAGES * row_bytes + 4 * 8 * self.columns)


def few_rows_tiling(
    weight_format: Format, num_inputs: int, widths: Sequence[int], is_gated: bool, num_rows: int
) -> FewRowsTiling | None:
    """Return the tiling for results of these widths, or None if the kernel should not take them.

    With `is_gated`, an activation combines two matrices into each result.
    """
    tile_outputs = _TILE_ROWS // 2 if is_gated else _TILE_ROWS
    num_tiles = sum(widths) // tile_outputs
    num_weights = num_tiles * _TILE_ROWS * num_inputs
    columns = math.ceil(num_rows / 8)
    if (
        (weight_format.mode, weight_format.bits) != ("affine", 4)
        or any(width % tile_outputs for width in widths)
        or num_weights < _MIN_WEIGHTS.get(columns, math.inf) * device.current().multiprocessors
    ):
        return None
    split_bytes = 4 * 8 * columns * sum(widths)
    max_splits = 1 if is_gated else max(min(_MAX_PARTIAL_BYTES // split_bytes, MAX_SPLITS), 1)

    def cost(tiles: FewRowsTiling) -> tuple[bool, int]:
        """Prefer not to split, and then the fewest weights for the busiest multiprocessor."""
        blocks_at_once = math.ceil(tiles.blocks * tiles.splits / device.current().multiprocessors)
        turns = math.ceil(num_tiles / tiles.blocks)
        return tiles.splits > 1, blocks_at_once * turns * tiles.warps * tiles.warp_inputs

    options = _tilings(weight_format, num_inputs, num_tiles, columns, max_splits)
    return min(options, key=cost, default=None)


def _tilings(
    weight_format: Format, num_inputs: int, num_tiles: int, columns: int, max_splits: int
) -> Iterator[FewRowsTiling]:
    """Yield the tilings that fit the device, and whose blocks all run at once."""
    gpu = device.current()
    for (held_columns, warp_inputs), max_warps in _MAX_WARPS.items():
        if held_columns != columns or num_inputs % warp_inputs:
            continue
        if warp_inputs > _MAX_GROUPS * weight_format.group_size:
            continue
        num_slices = num_inputs // warp_inputs
        for warps in range(min(num_slices, max_warps), min(num_slices, _BUSY_WARPS) - 1, -1):
            splits = math.ceil(num_slices / warps)
            blocks_at_once = math.ceil(_BUSY_WARPS / warps)
            max_blocks = max(blocks_at_once * gpu.multiprocessors // splits, 1)
            turns = math.ceil(num_tiles / max_blocks)
            blocks = math.ceil(num_tiles / turns)
            tiles = FewRowsTiling(columns, warp_inputs, warps, splits, blocks)
            fits = gpu.resident_blocks(tiles.shared_bytes(weight_format)) >= blocks_at_once
            if fits and splits <= max_splits:
                yield tiles
