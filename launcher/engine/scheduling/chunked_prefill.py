"""Sharing one step's prompt tokens."""

from launcher.engine.scheduling.memory_accountant import Chunks
from launcher.engine.scheduling.sequence import Sequence


def allocate_prefill_tokens(readers: list[Sequence], tokens: int, places: int) -> Chunks:
    """Prompts are finished in order of arrival, but short ones pass with up to half of the step.

    Short means at most half of what the oldest has left, so the oldest is never starved.
    """
    oldest, *others = readers
    short = sorted(
        (e for e in others if 2 * e.num_prefill_tokens_left <= oldest.num_prefill_tokens_left),
        key=lambda e: e.num_prefill_tokens_left,
    )
    chunks: dict[Sequence, int] = {}

    def give(queue: list[Sequence], share: int, most: int) -> int:
        for each in queue:
            count = min(each.next_chunk - chunks.get(each, 0), share)
            if count and (each in chunks or len(chunks) < most):
                chunks[each] = chunks.get(each, 0) + count
                share -= count
        return share

    unused = give(short, tokens // 2, places - 1)
    give(readers, tokens - tokens // 2 + unused, places)
    return chunks
