"""Choose a matmul's tile shape: how its work is divided among thread blocks and warps.

staging.cuh defines the terms step and turn. "Rows" are the rows of x, one for each token, and
"weight rows" are the output features.

The shapes were chosen by timing on an H100 and an H200. There are few, because each is one more
kernel to compile for every shape of layer. All fit the 99 KiB of shared memory that a GB10 gives a
block. The device decides how many blocks to aim for, and how many fit on a multiprocessor.
"""

import math
from typing import NamedTuple

from launcher.engine.backends.cuda import device
from launcher.engine.backends.cuda.formats import Format

MAX_GRAPH_TOKENS = 128  # the largest forward pass that is captured; a larger is not CPU-bound
MAX_SPLITS = 8  # the largest split-K factor
NARROW_WEIGHT_ROWS = 1024

_MIN_TURNS_PER_SPLIT = 2  # iterations of the main loop that each split must have
_WIDE_WEIGHT_ROWS = 16384


class Tiling(NamedTuple):
    """A tile shape: the template arguments of `Tiling` in staging.cuh."""

    tiles: int  # a warp takes 16 x `tiles` rows of weights
    columns: int  # a warp takes 8 x `columns` rows of x
    across: int  # warps over the outputs
    along: int  # warps over the inputs
    stages: int  # depth of the pipeline in shared memory

    @property
    def struct(self) -> str:
        return f"Tiling<{', '.join(map(str, self))}>"

    @property
    def rows(self) -> int:
        """The number of rows of x that one block takes."""
        return 8 * self.columns

    @property
    def weight_rows(self) -> int:
        """The number of rows of weights that one block takes."""
        return 16 * self.tiles * self.across

    @property
    def threads(self) -> int:
        return 32 * self.across * self.along

    def period(self, weight_format: Format) -> int:
        """Return the number of turns whose scales are copied to shared memory at once."""
        slice_bytes = 32 if self.columns == 1 else 16  # bytes of a row's scales to copy at once
        inputs_per_slice = slice_bytes // weight_format.scale_bytes * weight_format.group_size
        return max(inputs_per_slice // (self.along * weight_format.step), 1)

    def shared_bytes(self, weight_format: Format) -> int:
        """Return a block's shared memory, which holds the pipeline's stages and later the sums.

        This mirrors the layout in staging.cuh. The kernel asserts at compile time that both fit.
        """
        turn_inputs = self.along * weight_format.step
        period = self.period(weight_format)
        code_bytes = turn_inputs * weight_format.bits // 8
        # Rows that cannot be swizzled are padded instead, against shared memory's bank conflicts.
        padding = 16 if code_bytes % 128 or weight_format.run * weight_format.bits != 128 else 0
        stage_bytes = 2 * self.rows * turn_inputs + self.weight_rows * (code_bytes + padding)
        slice_bytes = period * turn_inputs // weight_format.group_size * weight_format.scale_bytes
        scale_buffer_bytes = self.weight_rows * (slice_bytes + (4 if slice_bytes < 32 else 16))
        num_scale_buffers = weight_format.group_arrays * (1 + math.ceil((self.stages - 1) / period))
        sum_bytes = 4 * self.along * self.rows * (self.weight_rows + 4)
        return max(self.stages * stage_bytes + num_scale_buffers * scale_buffer_bytes, sum_bytes)


# Tilings for dense layers.
_FEW_ROWS = Tiling(1, 1, 1, 4, 3)
_FEW_OUTPUTS = Tiling(1, 1, 1, 8, 3)  # there are few blocks, so each has more warps
_MANY_OUTPUTS = Tiling(2, 1, 1, 4, 2)
_MANY_ROWS = Tiling(2, 4, 2, 2, 2)
_SPLIT_ROWS = _MANY_ROWS._replace(stages=3)
# Tilings for experts.
_LONG_EXPERTS = Tiling(2, 1, 1, 4, 2)  # few tokens per expert, and many inputs
_SHORT_EXPERTS = Tiling(2, 1, 2, 2, 2)  # few tokens per expert, and few inputs
_BUSY_EXPERTS = Tiling(2, 8, 4, 1, 2)  # many tokens per expert
_FEW_EXPERTS = Tiling(2, 1, 1, 4, 3), Tiling(2, 1, 2, 2, 3)  # in order of preference


def for_dense(
    num_rows: int, weight_rows: int, num_steps: int, may_split: bool
) -> tuple[Tiling, int]:
    """Return the tiling and the split-K factor for a dense layer's matmul."""
    is_narrow = weight_rows <= NARROW_WEIGHT_ROWS and num_rows <= _MANY_ROWS.rows
    if num_rows <= _MANY_OUTPUTS.rows and weight_rows >= _WIDE_WEIGHT_ROWS:
        return _MANY_OUTPUTS, 1
    if num_rows <= _FEW_ROWS.rows or is_narrow:
        few_blocks = weight_rows <= 2 * device.current().multiprocessors * _FEW_OUTPUTS.weight_rows
        if few_blocks and num_steps >= 2 * _FEW_OUTPUTS.along:
            return _FEW_OUTPUTS, 1
        return _FEW_ROWS, 1
    if num_rows > _MANY_ROWS.rows or not may_split:
        return _MANY_ROWS, 1
    # Split K to get about three blocks per multiprocessor, if there are enough steps to divide.
    splits_to_fill_gpu = (
        3 * device.current().multiprocessors * _MANY_ROWS.weight_rows // weight_rows
    )
    max_splits = num_steps // (_MANY_ROWS.along * _MIN_TURNS_PER_SPLIT)
    splits = 1 << max(min(splits_to_fill_gpu, max_splits, MAX_SPLITS), 1).bit_length() - 1
    tiles = _SPLIT_ROWS if splits > 1 else _MANY_ROWS
    return tiles, splits


def fit_to_device(tiles: Tiling, weight_format: Format) -> Tiling:
    """Double a block's warps if a multiprocessor's shared memory holds only one block.

    A matmul of many rows is compute-bound, and four warps cannot hide its latencies. The added
    warps take more outputs, and share the block's copy of the inputs.
    """
    gpu = device.current()
    if tiles.columns == 1 or gpu.resident_blocks(tiles.shared_bytes(weight_format)) > 1:
        return tiles
    wider = tiles._replace(across=2 * tiles.across, stages=2)
    return wider if gpu.resident_blocks(wider.shared_bytes(weight_format)) else tiles


def expert_group_rows(num_assignments: int, num_experts: int) -> int:
    """Return the rows of an expert group, which is a tile of tokens that go to the same expert.

    It is large enough that a typical expert needs only one. `num_assignments` is tokens x top-k.
    """
    if 2 * num_assignments <= _LONG_EXPERTS.rows * num_experts:
        return _LONG_EXPERTS.rows
    return (
        _MANY_ROWS.rows if num_assignments <= _MANY_ROWS.rows * num_experts else _BUSY_EXPERTS.rows
    )


def for_heads(num_tokens: int, num_steps: int) -> Tiling:
    """Return the tiling for a matmul with a matrix for each head, which is like a busy expert."""
    group_rows = (tiles.rows for tiles in (_LONG_EXPERTS, _MANY_ROWS) if num_tokens <= tiles.rows)
    return for_experts(next(group_rows, _BUSY_EXPERTS.rows), num_steps)


def for_experts(group_rows: int, num_steps: int) -> Tiling:
    """Return the tiling for a grouped matmul whose expert groups have `group_rows` rows."""
    small_tiling = _LONG_EXPERTS if num_steps >= 2 * _LONG_EXPERTS.along else _SHORT_EXPERTS
    return next(
        tiles for tiles in (small_tiling, _MANY_ROWS, _BUSY_EXPERTS) if tiles.rows == group_rows
    )


def for_few_experts(
    group_rows: int, weight_rows: int, num_steps: int, weight_format: Format
) -> Tiling | None:
    """Return a tiling with a deeper pipeline, if all of a grouped matmul's blocks then run at once.

    Such a matmul takes as long as one block does. `weight_rows` counts those of every group.
    """
    gpu = device.current()
    for tiles in _FEW_EXPERTS:
        tiles = tiles._replace(stages=min(tiles.stages, math.ceil(num_steps / tiles.along) + 1))
        max_blocks = gpu.multiprocessors * gpu.resident_blocks(tiles.shared_bytes(weight_format))
        if group_rows == tiles.rows and weight_rows <= max_blocks * tiles.weight_rows:
            return tiles
    return None
