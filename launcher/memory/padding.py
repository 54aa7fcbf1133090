"""The empty blocks that let stock operations take rows of like length in one call."""

import math
from dataclasses import dataclass

PADDING_SHARE = 0.3  # of the blocks in use


@dataclass(frozen=True)
class PaddedPool:
    block_bytes: int  # with a step's work on an empty one
    layers: int = 0  # of pages, which are moved a layer at a time

    def wanted(self, blocks: int, rows: int) -> int:
        """The share; and of pages, one for each row to grow into, and room to move them all."""
        if not self.layers:
            return math.ceil(PADDING_SHARE * rows) * (rows > 1)
        padded = (1 + PADDING_SHARE) * blocks + rows
        return math.ceil(padded + (rows > 1) * padded / self.layers) - blocks
