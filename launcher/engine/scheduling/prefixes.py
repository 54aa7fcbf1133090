"""Sharing the prefixes of running sequences, so that a common prefix is prefilled only once."""

from bisect import insort

from launcher.engine.protocol.request import Request
from launcher.engine.scheduling.blocks import prefix_of
from launcher.engine.scheduling.prompt_cache import CacheEntry, PrefixMatch, reusable_length
from launcher.engine.scheduling.sequence import Sequence
from launcher.text.tokens import common_prefix

MIN_SNAPSHOT_GAP = 16  # tokens; a snapshot closer than this to the previous one saves too little
MIN_WAIT_TOKENS = 64  # a shorter shared prefix is prefilled again, not waited for


def cache_entry_of(seq: Sequence, is_snapshot: bool = False) -> CacheEntry:
    """Describe the computed tokens of `seq` as a cache entry. Its blocks are not retained here."""
    request = seq.request
    block_table = prefix_of(seq.block_table, seq.num_computed_tokens)
    assert block_table is not None
    last_boundary = max(request.boundaries, default=len(request.prompt) - MIN_SNAPSHOT_GAP)
    turn_start = last_boundary if seq.num_computed_tokens >= last_boundary > 0 else None
    tokens = seq.cache_tokens[: seq.num_computed_tokens]
    return CacheEntry(
        tokens, block_table, turn_start, is_snapshot, request.cache_salt, _cut_points(request)
    )


def snapshot_positions(seq: Sequence, match: PrefixMatch) -> list[int]:
    """Return the prompt positions at which to snapshot a cache that cannot be trimmed later.

    These are the message boundaries, or else the prompt's end, and the point where the prompt
    diverges from an earlier one: other prompts are likely to diverge there too.
    """
    last_position = len(seq.request.prompt) - 1
    positions = set(seq.request.boundaries or [last_position])
    if match.num_shared_tokens >= match.length + MIN_SNAPSHOT_GAP:
        positions.add(match.num_shared_tokens)
    return sorted(position for position in positions if match.length < position <= last_position)


def waits_for_shared_prefix(
    seq: Sequence, match: PrefixMatch, running: list[Sequence], is_trimmable: bool
) -> bool:
    """Return whether `seq` should wait for a running sequence to prefill a prefix that they share.

    If the cache cannot be trimmed, that sequence is also told to take a snapshot where the shared
    prefix ends.
    """
    min_gain = 1 if seq.has_waited_for_prefix else MIN_WAIT_TOKENS
    for leader in running:
        if not leader.num_prefill_tokens_left:
            continue
        if leader.request.cache_salt != seq.request.cache_salt:
            continue
        max_prefilled = min(len(leader.tokens), len(seq.tokens)) - 1
        num_common = min(common_prefix(leader.cache_tokens, seq.cache_tokens), max_prefilled)
        num_shared = reusable_length(num_common, _cut_points(leader.request))
        if num_shared > leader.num_computed_tokens and num_shared >= match.length + min_gain:
            has_snapshot_nearby = any(
                0 <= num_shared - position < MIN_SNAPSHOT_GAP for position in leader.snapshot_at
            )
            if not is_trimmable and not has_snapshot_nearby:
                insort(leader.snapshot_at, num_shared)
            seq.has_waited_for_prefix = True
            return True
    return False


def _cut_points(request: Request) -> tuple[int, ...]:
    """Return the lengths that a chat's later turns, or the same prompt again, will share."""
    image_ends = (item.end for item in request.mm_items)
    return (*request.boundaries, *image_ends, len(request.prompt) - 1)
