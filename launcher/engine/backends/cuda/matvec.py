"""Which products of one row go to matvec.cuh, and how they are divided among blocks.

The numbers were chosen by timing whole decode steps on an H100.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from launcher.engine.backends.cuda import device
from launcher.engine.backends.cuda.formats import Format

_WARP_INPUTS = 1024
_MAX_WARPS = 32
_TURN_ROWS = 4  # of weights
_INPUT_MULTIPLE = 256  # so that a row of scales is a whole number of copies

# A block of few warps shares its multiprocessor with others, and takes few turns.
_FEW_WARPS = 8
_BUSY_WARPS = 32  # on each multiprocessor
_MIN_TURNS = 4  # fewer do not repay converting the inputs
_MAX_TURNS = 8  # small blocks even out the multiprocessors' shares
_STAGES = 2
# A larger block runs alone, so it copies further ahead.
_LONE_MAX_TURNS = 32
_LONE_STAGES = 4


class MatvecTiling(NamedTuple):
    """A block's warps, its outputs, and the turns that it copies ahead."""

    warps: int
    outputs: int
    stages: int

    def shared_bytes(self, form: Format, joined: int) -> int:
        """Return the room for each warp's ring of codes, scales and zeros, and for its sums."""
        row_bytes = _WARP_INPUTS // 2 + 4 * _WARP_INPUTS // form.group_size
        return self.warps * (self.stages * _TURN_ROWS * row_bytes + 4 * self.outputs * joined)

    def blocks(self, widths: Sequence[int]) -> int:
        return sum(math.ceil(width / self.outputs) for width in widths)


def matvec_tiling(
    form: Format, inputs: int, widths: Sequence[int], joined: int
) -> MatvecTiling | None:
    """Return the tiling for results of these widths, or None if the kernel cannot take them.

    `joined` is 2 where a gate makes one result of two matrices.
    """
    warps = math.ceil(inputs / _WARP_INPUTS)
    turn_outputs = _TURN_ROWS // joined
    if (form.mode, form.bits) != ("affine", 4) or inputs % _INPUT_MULTIPLE or warps > _MAX_WARPS:
        return None
    if any(width % turn_outputs for width in widths):
        return None
    gpu = device.current()

    def turns_to_fit(resident_blocks: int, max_turns: int) -> int:
        """Find the fewest turns with which all the blocks run at once."""
        for turns in range(1, max_turns):
            blocks = MatvecTiling(warps, turns * turn_outputs, 1).blocks(widths)
            if blocks <= resident_blocks * gpu.multiprocessors:
                return turns
        return max_turns

    if warps > _FEW_WARPS:
        turns = turns_to_fit(1, _LONE_MAX_TURNS)
        max_stages = _LONE_STAGES
    else:
        turns = turns_to_fit(_BUSY_WARPS // warps, _MAX_TURNS)
        turns = max(turns, turns_to_fit(_FEW_WARPS // warps, _MIN_TURNS))
        max_stages = _STAGES
    for stages in range(min(turns, max_stages), 0, -1):
        tiles = MatvecTiling(warps, turns * turn_outputs, stages)
        if gpu.resident_blocks(tiles.shared_bytes(form, joined)):
            return tiles
    return None
