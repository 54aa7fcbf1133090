"""Status reporting: each request's progress, and the cache memory of the running sequences."""

from collections import Counter
from itertools import chain

from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.engine.protocol.stats import Progress
from launcher.engine.scheduling.prompt_cache import round_down_to_step
from launcher.engine.scheduling.request_queue import RequestQueue
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.model_spec import PAGE_TOKENS, CacheKind, KVCacheGroup, ModelSpec


def progress_of(queue: RequestQueue, now: float) -> dict[int, Progress]:
    """Return the progress of each request, by id.

    Waiting requests that admission has not reached yet are left out, since there may be very many.
    """
    reached = [seq for seq in queue.waiting if seq.waits_for or seq.has_started]
    waiting = {seq.request.id: _waiting_progress(seq) for seq in reached}
    return waiting | {seq.request.id: _running_progress(seq, now) for seq in queue.running}


def state_bytes(running: list[Sequence], model_spec: ModelSpec) -> Counter[CacheKind]:
    """Return the cache memory of `running` by kind of layer. A shared page is counted once."""
    num_pages = {kv_group: _count_pages(running, kv_group) for kv_group in model_spec.page_bytes}
    bytes_by_kind: Counter[CacheKind] = Counter({spec.kind: 0 for spec in model_spec.caches})
    for spec in model_spec.caches:
        if spec.pool.paged:
            num_tokens = num_pages[spec.pool] * PAGE_TOKENS
            spec_bytes = num_tokens * spec.layers * spec.layer_bytes
        else:
            spec_bytes = sum(spec.bytes(seq.num_reserved_tokens, 1) for seq in running)
        bytes_by_kind[spec.kind] += spec_bytes
    return bytes_by_kind


def _count_pages(running: list[Sequence], kv_group: KVCacheGroup) -> int:
    pages = set(chain.from_iterable(seq.block_table[kv_group] for seq in running))
    return len(pages - {NULL_BLOCK})


def _waiting_progress(seq: Sequence) -> Progress:
    num_output_tokens = len(seq.tokens) - len(seq.request.prompt)
    state = "paused" if seq.has_started else "waiting"
    return Progress(state, seq.waits_for, seq.cached_tokens, answer_tokens=num_output_tokens)


def _running_progress(seq: Sequence, now: float) -> Progress:
    prompt_length = len(seq.request.prompt)
    if seq.is_decoding:
        position = len(seq.tokens)
        num_prefilled = prompt_length
    else:
        position = seq.num_computed_tokens
        # Prefill starts where the cached prefix ends, so an exact count would reveal that length.
        num_prefilled = min(round_down_to_step(position), prompt_length)
    start_time, start_position = seq.phase_start
    tokens_per_second = None
    if now > start_time and position > start_position:
        tokens_per_second = (position - start_position) / (now - start_time)
    return _waiting_progress(seq)._replace(
        state="answering" if seq.is_decoding else "reading",
        read_tokens=num_prefilled,
        tokens_per_second=tokens_per_second,
    )
