"""Seeing to it that a prefix which several prompts share is read only once."""

from bisect import insort

from launcher.engine.protocol.request import Request
from launcher.engine.scheduling.blocks import prefix_of
from launcher.engine.scheduling.prompt_cache import CacheEntry, PrefixMatch, reusable_length
from launcher.engine.scheduling.sequence import Sequence
from launcher.text.tokens import common_prefix

MIN_SNAPSHOT_GAP = 16  # a snapshot this close to the one before saves too little
MIN_WAIT_TOKENS = 64  # a shorter prefix is read again, not waited for


def cache_entry_of(each: Sequence, is_snapshot: bool = False) -> CacheEntry:
    """The state as it stands, which holds no reference yet."""
    request, table = each.request, prefix_of(each.block_table, each.num_computed_tokens)
    assert table is not None
    start = max(request.boundaries, default=len(request.prompt) - MIN_SNAPSHOT_GAP)
    turn_start = start if each.num_computed_tokens >= start > 0 else None
    tokens = each.tokens[: each.num_computed_tokens]
    return CacheEntry(
        tokens, table, turn_start, is_snapshot, request.cache_salt, _cut_points(request)
    )


def snapshot_positions(each: Sequence, match: PrefixMatch) -> list[int]:
    """Where a state that cannot be cut back is worth keeping."""
    last = len(each.request.prompt) - 1
    places = {*(each.request.boundaries or [last])}
    if match.shared >= match.length + MIN_SNAPSHOT_GAP:
        places.add(match.shared)  # where prompts part ways, others will too
    return sorted(at for at in places if match.length < at <= last)


def waits_for_shared_prefix(
    each: Sequence, match: PrefixMatch, running: list[Sequence], rewinds: bool
) -> bool:
    """Whether to wait for a prefix that a running request is about to read, and will then lend."""
    least = 1 if each.has_waited_for_prefix else MIN_WAIT_TOKENS
    for leader in running:
        if (
            not leader.num_prefill_tokens_left
            or leader.request.cache_salt != each.request.cache_salt
        ):
            continue
        readable = min(len(leader.tokens), len(each.tokens)) - 1
        common = min(common_prefix(leader.tokens, each.tokens), readable)
        shared = reusable_length(common, _cut_points(leader.request))
        if shared > leader.num_computed_tokens and shared >= match.length + least:
            planned = any(0 <= shared - at < MIN_SNAPSHOT_GAP for at in leader.snapshot_at)
            if not rewinds and not planned:
                insort(leader.snapshot_at, shared)
            each.has_waited_for_prefix = True
            return True
    return False


def _cut_points(request: Request) -> tuple[int, ...]:
    """Return the lengths that a chat's later turns, or the same prompt again, will share."""
    return (*request.boundaries, len(request.prompt) - 1)
