"""Which tokens of a forward pass belong to which sequence.

In a packed pass the model sees each token as a row of its own, `[tokens, 1, width]`, with a
position for each. So its matmuls run once over all tokens, with no padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

import mlx.core as mx

# The attention layers in which a token also sees the later tokens of its pass.
Bidirectional = Literal["all", "sliding", None]


@dataclass(frozen=True)
class ForwardBatch:
    """The lengths of the sequences in one forward pass."""

    context_lens: Sequence[int]  # each sequence's tokens that are already cached
    query_lens: Sequence[int]  # each sequence's tokens in this pass
    packed: bool  # if not, the batch is one sequence, of shape `[1, tokens]`
    positions: mx.array | None = None  # replaces `context_lens` while a graph is captured
    num_draft_tokens: Sequence[int] = ()  # how many of each sequence's last tokens may be rejected
    is_draft: bool = False  # a draft head's pass, which leaves the stores' upkeep to the model's
    rope_shifts: Sequence[int] = ()  # see `ScheduledSeq.rope_shift`; empty if all are 0
    bidirectional: Bidirectional = None  # set for a pass of one picture's tokens
    # What the device takes off `context_lens`, in a graph's decode pass on paged stores. It has an
    # entry for each sequence that is not padding.
    num_rejected: mx.array | None = None

    @cached_property
    def rope_starts(self) -> Sequence[int]:
        """The rotary position of each sequence's first token."""
        if not self.rope_shifts:
            return self.context_lens
        return [sum(pair) for pair in zip(self.context_lens, self.rope_shifts, strict=True)]

    @cached_property
    def verifies(self) -> bool:
        """Whether some sequence has several tokens in this pass, and may lose the last of them."""
        return any(self.num_draft_tokens) and not self.decodes

    @cached_property
    def decodes(self) -> bool:
        """Whether no sequence has more than one token in this pass."""
        return max(self.query_lens) == 1

    @cached_property
    def query_start_loc(self) -> list[int]:
        """The index of each sequence's first token, followed by the total number of tokens."""
        return [0, *accumulate(self.query_lens)]

    @cached_property
    def offset(self) -> int | mx.array:
        """The offset for RoPE: each token's position if packed, or else the first token's."""
        if self.positions is not None:
            return self.positions
        if not self.packed:
            return self.rope_starts[0]
        spans = zip(self.rope_starts, self.query_lens, strict=True)
        return mx.array(
            [position for start, length in spans for position in range(start, start + length)]
        )

    def shaped(self, tokens: mx.array) -> mx.array:
        """Reshape a flat array of tokens into the model's input."""
        return tokens[:, None] if self.packed else tokens[None]
