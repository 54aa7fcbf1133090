"""Decide which matmuls of one row go to the GEMV kernel of matvec.cuh, and choose its tiling.

The constants were chosen by timing complete decode steps on an H100.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from launcher.engine.backends.cuda import device
from launcher.engine.backends.cuda.formats import Format

_WARP_INPUTS = 1024  # inputs that one warp takes
_MAX_WARPS = 32  # the most whose registers fit a multiprocessor
_TURN_ROWS = 4  # rows of weights in a turn, which is one iteration of the main loop
_INPUT_MULTIPLE = 256  # so that a row of scales is a whole number of copies

# A block of few warps shares its multiprocessor with others, and takes few turns.
_FEW_WARPS = 8
_MIN_TURNS = 4  # fewer turns do not repay converting the inputs to fixed point
_MAX_TURNS = 8  # small blocks balance the load over the multiprocessors
_STAGES = 2
# A block of more warps has its multiprocessor to itself, so it needs a deeper pipeline.
_LONE_MAX_TURNS = 32
_LONE_STAGES = 4


class MatvecTiling(NamedTuple):
    """A thread block's number of warps, number of outputs, and pipeline depth in turns."""

    warps: int
    outputs: int
    stages: int

    def shared_bytes(self, weight_format: Format, matrices_per_result: int) -> int:
        """Return a block's shared memory: each warp's staged codes, scales and zeros, and sums."""
        row_bytes = _WARP_INPUTS // 2 + 4 * _WARP_INPUTS // weight_format.group_size
        return self.warps * (
            self.stages * _TURN_ROWS * row_bytes + 4 * self.outputs * matrices_per_result
        )

    def blocks(self, widths: Sequence[int]) -> int:
        """Count the thread blocks that cover results of these widths."""
        return sum(math.ceil(width / self.outputs) for width in widths)


def matvec_tiling(
    weight_format: Format, num_inputs: int, widths: Sequence[int], matrices_per_result: int
) -> MatvecTiling | None:
    """Return the tiling for results of these widths, or None if the kernel cannot take them.

    `matrices_per_result` is 2 where a gated activation combines two matrices, else 1.
    """
    num_warps = math.ceil(num_inputs / _WARP_INPUTS)
    turn_outputs = _TURN_ROWS // matrices_per_result
    if (
        (weight_format.mode, weight_format.bits) != ("affine", 4)
        or num_inputs % _INPUT_MULTIPLE
        or num_warps > _MAX_WARPS
    ):
        return None
    if any(width % turn_outputs for width in widths):
        return None
    gpu = device.current()

    def turns_to_fit(resident_blocks: int, max_turns: int) -> int:
        """Find the fewest turns with which all the blocks run at once."""
        for turns in range(1, max_turns):
            num_blocks = MatvecTiling(num_warps, turns * turn_outputs, 1).blocks(widths)
            if num_blocks <= resident_blocks * gpu.multiprocessors:
                return turns
        return max_turns

    if num_warps > _FEW_WARPS:
        turns = turns_to_fit(1, _LONE_MAX_TURNS)
        max_stages = _LONE_STAGES
    else:
        turns = turns_to_fit(_MAX_WARPS // num_warps, _MAX_TURNS)
        turns = max(turns, turns_to_fit(_FEW_WARPS // num_warps, _MIN_TURNS))
        max_stages = _STAGES
    for stages in range(min(turns, max_stages), 0, -1):
        tiles = MatvecTiling(num_warps, turns * turn_outputs, stages)
        if gpu.resident_blocks(tiles.shared_bytes(weight_format, matrices_per_result)):
            return tiles
    return None
