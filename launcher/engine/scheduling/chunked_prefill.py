"""Chunked prefill: dividing one step's token budget between the prompts."""

from launcher.engine.scheduling.image_tokens import image_across
from launcher.engine.scheduling.memory_accountant import ChunkSizes
from launcher.engine.scheduling.sequence import Sequence


def allocate_prefill_tokens(
    prefilling: list[Sequence], token_budget: int, max_seqs: int
) -> ChunkSizes:
    """Divide `token_budget` between at most `max_seqs` of `prefilling`, which is oldest first.

    Prompts are prefilled in order of arrival, but a short one may overtake: if it has at most half
    as many tokens left as the oldest, it gets up to half of the budget. The other half goes to the
    oldest first, so that one never starves.
    """
    oldest, *younger = prefilling
    short_seqs = [
        seq for seq in younger if 2 * seq.num_prefill_tokens_left <= oldest.num_prefill_tokens_left
    ]
    short_seqs.sort(key=lambda seq: seq.num_prefill_tokens_left)
    chunks: dict[Sequence, int] = {}

    def allocate(seqs: list[Sequence], num_tokens: int, max_chunks: int) -> int:
        """Give `num_tokens` to `seqs` in order, and return the number left over."""
        for seq in seqs:
            num_added = min(seq.max_chunk_size - chunks.get(seq, 0), num_tokens)
            if num_added and (seq in chunks or len(chunks) < max_chunks):
                chunks[seq] = chunks.get(seq, 0) + num_added
                num_tokens -= num_added
        return num_tokens

    short_budget = token_budget // 2
    num_unused = allocate(short_seqs, short_budget, max_seqs - 1)
    allocate(prefilling, token_budget - short_budget + num_unused, max_seqs)
    return chunks


def keep_images_whole(chunks: ChunkSizes, oldest: Sequence) -> ChunkSizes:
    """Cut back each chunk that ends inside a picture whose tokens must see one another.

    If that leaves the oldest sequence nothing, the step is its picture alone. `Capacity.min_chunk`
    keeps memory for that, and the sequence cannot starve.
    """
    whole_chunks = {}
    for seq, size in chunks.items():
        start = seq.num_computed_tokens
        item = image_across(seq.request.mm_items, start + size)
        if not item:
            whole_chunks[seq] = size
        elif start < item.offset:
            whole_chunks[seq] = item.offset - start
        elif seq is oldest:
            return {seq: item.end - start}
    return whole_chunks
