"""Seeing to it that a prefix which several prompts share is read only once."""

from bisect import insort

from launcher.engine.scheduling.prompt_cache import Match
from launcher.engine.scheduling.sequence import Sequence
from launcher.text.tokens import common_prefix

MIN_SNAPSHOT_GAP = 16  # a snapshot this close to the one before saves too little
MIN_WAIT_TOKENS = 64  # a shorter prefix is read again, not waited for


def snapshot_places(each: Sequence, match: Match) -> list[int]:
    """Where a state that cannot be cut back is worth keeping."""
    last = len(each.request.prompt) - 1
    places = {*(each.request.boundaries or [last])}
    if match.shared >= match.length + MIN_SNAPSHOT_GAP:
        places.add(match.shared)  # where prompts part ways, others will too
    return sorted(at for at in places if match.length < at <= last)


def follow(each: Sequence, match: Match, running: list[Sequence], rewinds: bool) -> bool:
    """Whether to wait for a prefix that an older request is about to read, and will then lend."""
    for leader in running:
        if leader.arrival > each.arrival or not leader.unread:
            continue
        readable = min(len(leader.tokens), len(each.tokens)) - 1
        shared = min(common_prefix(leader.tokens, each.tokens), readable)
        if shared > leader.computed and shared >= match.length + MIN_WAIT_TOKENS:
            planned = any(0 <= shared - at < MIN_SNAPSHOT_GAP for at in leader.snapshot_at)
            if not rewinds and not planned:
                insort(leader.snapshot_at, shared)
            return True
    return False
