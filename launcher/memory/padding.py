"""The spare blocks that let MLX's own operations batch sequences of similar length in one call."""

import math
from dataclasses import dataclass

PADDING_SHARE = 0.3  # of the blocks in use


@dataclass(frozen=True)
class PaddedPool:
    """What padding costs in one KV cache group."""

    block_bytes: int  # one empty block, and the working memory that a step spends on it
    layers: int = 0  # that hold pages, which compaction moves a layer at a time; 0 for slots

    def num_spare_blocks(self, num_blocks: int, num_seqs: int) -> int:
        """Return the number of spare blocks to reserve.

        For pages, that is 30% of those in use, one page for each sequence to grow into, and one
        layer's worth for compaction. For slots, it is 30% of the sequences. A lone sequence needs
        neither compaction nor spare slots.
        """
        if not self.layers:
            return math.ceil(PADDING_SHARE * num_seqs) if num_seqs > 1 else 0
        padded = (1 + PADDING_SHARE) * num_blocks + num_seqs
        compaction = padded / self.layers if num_seqs > 1 else 0
        return math.ceil(padded + compaction) - num_blocks
