"""How far each request has come, and what the running ones hold."""

from collections import Counter
from itertools import chain

from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.engine.protocol.stats import Progress
from launcher.engine.scheduling.prompt_cache import round_down_to_step
from launcher.engine.scheduling.request_queue import RequestQueue
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.model_spec import PAGE_TOKENS, CacheKind, ModelSpec


def progress_of(roster: RequestQueue, now: float) -> dict[int, Progress]:
    """By request. One that only stands in the queue is left out, since there may be very many."""
    known = [each for each in roster.waiting if each.waits_for or each.key >= 0]
    waiting = {each.request.id: _progress(each) for each in known}
    return waiting | {each.request.id: _running(each, now) for each in roster.running}


def state_bytes(running: list[Sequence], shape: ModelSpec) -> Counter[CacheKind]:
    pages = {
        pool: len({*chain.from_iterable(each.block_table[pool] for each in running)} - {NULL_BLOCK})
        for pool in shape.page_bytes
    }
    held: Counter[CacheKind] = Counter({group.kind: 0 for group in shape.caches})
    for group in shape.caches:
        if group.pool.paged:
            held[group.kind] += pages[group.pool] * PAGE_TOKENS * group.layers * group.layer_bytes
        else:
            held[group.kind] += sum(group.bytes(each.num_reserved_tokens, 1) for each in running)
    return held


def _progress(each: Sequence) -> Progress:
    answered = len(each.tokens) - len(each.request.prompt)
    state = "paused" if each.key >= 0 else "waiting"
    return Progress(state, each.waits_for, each.cached_tokens, answer_tokens=answered)


def _running(each: Sequence, now: float) -> Progress:
    since, start = each.pace_from
    done = len(each.tokens) if each.is_decoding else each.num_computed_tokens
    # Prefill starts where the cached prefix ends, so it is reported in the same steps.
    read_tokens = (
        len(each.request.prompt)
        if each.is_decoding
        else round_down_to_step(each.num_computed_tokens)
    )
    return _progress(each)._replace(
        state="answering" if each.is_decoding else "reading",
        read_tokens=min(read_tokens, len(each.request.prompt)),
        tokens_per_second=(done - start) / (now - since) if now > since and done > start else None,
    )
