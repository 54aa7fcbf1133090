"""Which tokens of a forward pass belong to which sequence.

In a packed pass the model sees each token as a row of its own, `[tokens, 1, width]`, with a
position for each. So its matrix products run once over all tokens, with no padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import mlx.core as mx


@dataclass(frozen=True)
class ForwardBatch:
    context_lens: Sequence[int]
    query_lens: Sequence[int]
    packed: bool  # otherwise one sequence, as `[1, tokens]`
    positions: mx.array | None = None  # in place of `pasts`, while a step is traced

    @cached_property
    def decodes(self) -> bool:
        return max(self.query_lens) == 1

    @cached_property
    def query_start_loc(self) -> list[int]:
        """Each sequence's first token in the pass, and then the number of tokens."""
        return [0, *accumulate(self.query_lens)]

    @cached_property
    def offset(self) -> int | mx.array:
        if self.positions is not None:
            return self.positions
        if not self.packed:
            return self.context_lens[0]
        spans = zip(self.context_lens, self.query_lens, strict=True)
        return mx.array([p for past, count in spans for p in range(past, past + count)])

    def shaped(self, tokens: mx.array) -> mx.array:
        return tokens[:, None] if self.packed else tokens[None]
