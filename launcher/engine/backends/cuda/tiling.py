"""Choose a matmul's tile shape: how its work is divided among thread blocks and warps.

staging.cuh defines the terms step and turn. "Rows" are the rows of x, one for each token, and
"weight rows" are the output features.

The shapes were chosen by timing on an H100 and an H200. There are few, because each is one more
kernel to compile for every shape of layer. The device decides how many blocks to aim for, and which
shapes fit on a multiprocessor.
"""

import math
from typing import NamedTuple

from launcher.engine.backends.cuda import device
from launcher.engine.backends.cuda.formats import Format

MAX_GRAPH_TOKENS = 128  # the largest forward pass that is captured; a larger is not CPU-bound
MAX_SPLITS = 8  # the largest split-K factor

_MIN_TURNS_PER_SPLIT = 2  # iterations of the main loop that each split must have
_NARROW_WEIGHT_ROWS = 1024
_WIDE_WEIGHT_ROWS = 16384
_SPLIT_BLOCKS = 5  # for each multiprocessor, when a matmul of few rows is split


class Tiling(NamedTuple):
    """A tile shape, which begins with the template arguments of `Tiling` in staging.cuh."""

    tiles: int  # a warp takes 16 x `tiles` rows of weights
    columns: int  # a warp takes 8 x `columns` rows of x
    across: int  # warps over the outputs
    along: int  # warps over the inputs
    stages: int  # depth of the pipeline in shared memory
    splits: int = 1  # the split-K factor
    min_shared_bytes: int = 0  # limits the blocks that share a multiprocessor

    @property
    def struct(self) -> str:
        return f"Tiling<{', '.join(map(str, self[:5]))}>"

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
        # The bytes of a row's scales to copy at once. Splits are a whole number of periods long.
        slice_bytes = 32 if self.columns == self.splits == 1 else 16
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
        pipeline_bytes = self.stages * stage_bytes + num_scale_buffers * scale_buffer_bytes
        return max(pipeline_bytes, sum_bytes, self.min_shared_bytes)


# Tilings for dense layers.
_FEW_ROWS = Tiling(1, 1, 1, 4, 3)
_FEW_OUTPUTS = Tiling(1, 1, 1, 8, 3)  # there are few blocks, so each has more warps
_MANY_OUTPUTS = Tiling(2, 1, 1, 4, 2)
_MANY_ROWS = Tiling(2, 4, 2, 2, 2)
# For 9 to 32 rows, in order of preference, with the blocks whose registers fit a multiprocessor.
# Longer turns read longer pieces of each row of weights, which memory delivers faster.
_SOME_ROWS = {Tiling(2, 4, 2, 4, 2): 2, _MANY_ROWS: 4, Tiling(3, 4, 3, 2, 2): 2}
# Tilings for experts.
_LONG_EXPERTS = Tiling(2, 1, 1, 4, 2)  # few tokens per expert, and many inputs
_SHORT_EXPERTS = Tiling(2, 1, 2, 2, 2)  # few tokens per expert, and few inputs
_BUSY_EXPERTS = Tiling(2, 8, 4, 1, 2)  # many tokens per expert
# For so few experts that all blocks run at once, in order of preference.
_FEW_EXPERTS = _LONG_EXPERTS._replace(stages=3), _SHORT_EXPERTS._replace(stages=3), _SHORT_EXPERTS


def for_dense(
    weight_format: Format, num_rows: int, weight_rows: int, num_inputs: int, may_split: bool
) -> Tiling:
    """Return the tiling for a dense layer's matmul."""
    num_steps = math.ceil(num_inputs / weight_format.step)
    if num_rows > _MANY_ROWS.rows:
        return _MANY_ROWS
    if num_rows > _FEW_ROWS.rows and weight_rows > _NARROW_WEIGHT_ROWS:
        return _for_some_rows(weight_format, num_rows, weight_rows, num_steps, may_split)
    if weight_rows >= _WIDE_WEIGHT_ROWS:
        return _MANY_OUTPUTS._replace(stages=3) if weight_format.bits == 8 else _MANY_OUTPUTS
    multiprocessors = device.current().multiprocessors
    if weight_rows <= 2 * multiprocessors * _FEW_OUTPUTS.weight_rows:
        return _FEW_OUTPUTS if num_steps >= 2 * _FEW_OUTPUTS.along else _FEW_ROWS
    if may_split and num_inputs > weight_rows:
        tiles = _split(_MANY_OUTPUTS, weight_rows, num_steps, _SPLIT_BLOCKS * multiprocessors)
        if tiles.splits > 1:
            return tiles
    return _FEW_ROWS


def _for_some_rows(
    weight_format: Format, num_rows: int, weight_rows: int, num_steps: int, may_split: bool
) -> Tiling:
    """Return the first tiling whose blocks all run at once: a second wave would idle the GPU."""
    gpu = device.current()
    columns = math.ceil(num_rows / 8)
    for shape, max_blocks in _SOME_ROWS.items():
        tiles = shape._replace(columns=columns)
        resident_blocks = min(gpu.resident_blocks(tiles.shared_bytes(weight_format)), max_blocks)
        wave_blocks = resident_blocks * gpu.multiprocessors
        if weight_rows <= wave_blocks * tiles.weight_rows:
            # Blocks that start early would crowd onto the first multiprocessors that come free.
            tiles = tiles._replace(min_shared_bytes=gpu.shared_bytes // (resident_blocks + 1))
            return _split(tiles, weight_rows, num_steps, wave_blocks) if may_split else tiles
    return _MANY_ROWS._replace(columns=columns)


def _split(tiles: Tiling, weight_rows: int, num_steps: int, max_blocks: int) -> Tiling:
    """Split K as often as `max_blocks` allows, if there are enough steps to divide."""
    splits_to_fill_gpu = max_blocks // math.ceil(weight_rows / tiles.weight_rows)
    max_splits = num_steps // (tiles.along * _MIN_TURNS_PER_SPLIT)
    return tiles._replace(splits=max(min(splits_to_fill_gpu, max_splits, MAX_SPLITS), 1))


def fit_to_device(tiles: Tiling, weight_format: Format) -> Tiling:
    """Double a block's warps if a multiprocessor's shared memory holds only one block.

    A matmul of many rows is compute-bound, and four warps cannot hide its latencies. The added
    warps take more outputs, and share the block's copy of the inputs.
    """
    gpu = device.current()
    is_small = tiles.columns > 1 and tiles.threads <= _MANY_ROWS.threads
    if not is_small or gpu.resident_blocks(tiles.shared_bytes(weight_format)) > 1:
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
    """Return a tiling with which all of a grouped matmul's blocks run at once, if there is one.

    Such a matmul takes as long as one block does. `weight_rows` counts those of every group.
    """
    gpu = device.current()
    for tiles in _FEW_EXPERTS:
        tiles = tiles._replace(stages=min(tiles.stages, math.ceil(num_steps / tiles.along) + 1))
        max_blocks = gpu.multiprocessors * gpu.resident_blocks(tiles.shared_bytes(weight_format))
        if group_rows == tiles.rows and weight_rows <= max_blocks * tiles.weight_rows:
            return tiles
    return None
