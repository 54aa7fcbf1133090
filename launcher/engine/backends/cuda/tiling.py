"""How a product is divided among blocks and warps. staging.cuh explains a tiling's numbers.

They were chosen by timing on an H100 and an H200. Each is one more kernel to compile for each shape
of layer, and all fit the 99 KiB of shared memory that a GB10 gives a block. How many blocks are
wanted, and how many fit a multiprocessor, comes from the device.
"""

from typing import NamedTuple

from launcher.engine.backends.cuda import device
from launcher.engine.backends.cuda.formats import Format

MAX_REPLAYED_TOKENS = 128  # the host does not bound a larger step

_SPLITS, _FEWEST_TURNS = (1, 2, 4, 8), 2
_NARROW_WEIGHT_ROWS, _WIDE_WEIGHT_ROWS = 1024, 16384


class Tiling(NamedTuple):
    tiles: int
    columns: int
    across: int
    along: int
    stages: int

    @property
    def struct(self) -> str:
        return f"Tiling<{', '.join(map(str, self))}>"

    @property
    def rows(self) -> int:
        return 8 * self.columns

    @property
    def weight_rows(self) -> int:
        return 16 * self.tiles * self.across

    @property
    def threads(self) -> int:
        return 32 * self.across * self.along

    def period(self, form: Format) -> int:
        slice_bytes = 32 if self.columns == 1 else 16  # of a row's scales
        inputs = slice_bytes // form.scale_bytes * form.group_size
        return max(inputs // (self.along * form.step), 1)

    def shared_bytes(self, form: Format) -> int:
        """Room for the stages, and later for the sums. The kernel asserts that both fit."""
        turn, period = self.along * form.step, self.period(form)
        codes = turn * form.bits // 8
        padding = 16 if codes % 128 or form.run * form.bits != 128 else 0
        stage = 2 * self.rows * turn + self.weight_rows * (codes + padding)
        scale_slice = period * turn // form.group_size * form.scale_bytes
        scales = self.weight_rows * (scale_slice + (4 if scale_slice < 32 else 16))
        scale_buffers = form.group_arrays * (1 - (1 - self.stages) // period)
        sums = 4 * self.along * self.rows * (self.weight_rows + 4)
        return max(self.stages * stage + scale_buffers * scales, sums)


_FEW_ROWS = Tiling(1, 1, 1, 4, 3)
_FEW_OUTPUTS = Tiling(1, 1, 1, 8, 3)  # there are few blocks, so each has more warps
_MANY_OUTPUTS = Tiling(2, 1, 1, 4, 2)
_MANY_ROWS = Tiling(2, 4, 2, 2, 2)
_SPLIT_ROWS = _MANY_ROWS._replace(stages=3)
_LONG_EXPERTS = Tiling(2, 1, 1, 4, 2)
_SHORT_EXPERTS = Tiling(2, 1, 2, 2, 2)
_BUSY_EXPERTS = Tiling(2, 8, 4, 1, 2)


def for_dense(rows: int, weight_rows: int, steps: int, may_split: bool) -> tuple[Tiling, int]:
    """The tiling, and the number of parts into which the inputs are split among blocks."""
    narrow = weight_rows <= _NARROW_WEIGHT_ROWS and rows <= _MANY_ROWS.rows
    if rows <= _MANY_OUTPUTS.rows and weight_rows >= _WIDE_WEIGHT_ROWS:
        return _MANY_OUTPUTS, 1
    if rows <= _FEW_ROWS.rows or narrow:
        few_blocks = weight_rows <= 2 * device.current().multiprocessors * _FEW_OUTPUTS.weight_rows
        return _FEW_OUTPUTS if few_blocks and steps >= 2 * _FEW_OUTPUTS.along else _FEW_ROWS, 1
    if rows > _MANY_ROWS.rows or not may_split:
        return _MANY_ROWS, 1
    wanted = 3 * device.current().multiprocessors * _MANY_ROWS.weight_rows // weight_rows
    possible = steps // (_MANY_ROWS.along * _FEWEST_TURNS)
    splits = max(n for n in _SPLITS if n == 1 or n <= min(wanted, possible))
    return _SPLIT_ROWS if splits > 1 else _MANY_ROWS, splits


def fit_to_device(tiles: Tiling, form: Format) -> Tiling:
    """Double a block's warps where a multiprocessor's shared memory holds only one block.

    A product of many rows is bound by arithmetic, and four warps cannot hide its latencies. The
    added warps take more outputs, and share the block's copy of the inputs.
    """
    gpu = device.current()
    if tiles.columns == 1 or gpu.resident_blocks(tiles.shared_bytes(form)) > 1:
        return tiles
    wider = tiles._replace(across=2 * tiles.across, stages=2)
    return wider if gpu.resident_blocks(wider.shared_bytes(form)) else tiles


def batch_rows(choices: int, experts: int) -> int:
    """The rows in a batch of one expert: enough that a typical expert needs only one."""
    if 2 * choices <= _LONG_EXPERTS.rows * experts:
        return _LONG_EXPERTS.rows
    return _MANY_ROWS.rows if choices <= _MANY_ROWS.rows * experts else _BUSY_EXPERTS.rows


def for_experts(rows: int, steps: int) -> Tiling:
    few = _LONG_EXPERTS if steps >= 2 * _LONG_EXPERTS.along else _SHORT_EXPERTS
    return next(tiles for tiles in (few, _MANY_ROWS, _BUSY_EXPERTS) if tiles.rows == rows)
