"""Bound the attention scores of one prefill step.

Where attention is not fused, a chunk builds a score for each of its tokens, each token of context
and each head. Full chunks would then take tens of GiB at a long context, and push other chats out
of the prompt cache. Attention is most of such a step's time, so a smaller chunk costs little.
"""

from collections.abc import Sequence

from launcher.memory.costs import Costs
from launcher.settings.sizes import GIB

MAX_SCORES_BYTES = 2 * GIB
MIN_TOKENS = 128  # with fewer in a step, reading the weights would take too much of its time


def within_score_limit(costs: Costs, chunks: Sequence[tuple[int, int]]) -> bool:
    """Return whether a step over `(new tokens, context)` chunks may stay as large as it is."""
    scores_bytes = sum(costs.attention_bytes(tokens, context) for tokens, context in chunks)
    num_tokens = sum(tokens for tokens, _ in chunks)
    return num_tokens <= MIN_TOKENS or scores_bytes <= MAX_SCORES_BYTES
