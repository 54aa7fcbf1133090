"""Slabs under any order of events: pages keep their contents, and padding its allowance."""

from itertools import count

import mlx.core as mx
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.engine.backends.portable.pages import PageStore
from launcher.engine.model.cache_specs import Heads, LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS, KVCacheGroup

LAYERS, HEADS = 3, Heads(1, 32, mx.float32)
PAGE_BYTES = LAYERS * 2 * 32 * 4 * PAGE_TOKENS
KINDS = ["join", "join", "share", "grow", "slide", "rest", "leave", "allow", "step", "step"]
EVENTS = st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 23)), min_size=25, max_size=40)


def page_of(number):
    return [[mx.full((1, 1, PAGE_TOKENS, 32), number + n / 4)] * 2 for n in range(LAYERS)]


@settings(max_examples=40)
@given(EVENTS, st.sampled_from([FULL_ATTENTION, KVCacheGroup(window=300)]))
def test_pages_keep_their_contents_within_the_allowance(events, pool):
    store, serial, spare = (
        PageStore([LayerCacheSpec("attention", pool, HEADS, HEADS)] * LAYERS),
        count(),
        12,
    )
    running, resting, held = [], [], set()
    for kind, n in events:
        row = n % len(running) if running else None
        if kind == "join" or row is None:
            running += [tuple(next(serial) for _ in range(1 + n % 3)) for _ in range(1 + n // 12)]
        elif kind == "share":
            running.append((*running[row][:-1], next(serial)))
        elif kind == "grow":
            running[row] += (next(serial),)
        elif kind == "slide" and pool.window:
            running[row] = (NULL_BLOCK,) * (len(running[row]) - 1) + running[row][-1:]
        elif kind == "rest":
            resting = [running.pop(row), *resting[:2]]
        elif kind == "leave":
            del running[row]
        elif kind == "allow":
            spare = n
        live = {page for table in running + resting for page in table} - {NULL_BLOCK}
        store.free(held - live)
        store.allocate_padded(running, spare)
        for page in live - held:
            store.restore(page, page_of(page))
        held = live
        for _ in range(1 + n // 3 if running and kind == "step" else 0):
            pasts = [len(table) * PAGE_TOKENS - 1 - n * 3 for table in running]
            store.build_metadata(ForwardBatch(pasts, [1] * len(running), True), running)
        arrays = [a for layer in store.slabs.arrays for parts in layer.values() for a in parts]
        assert sum(array.nbytes for array in arrays) <= (len(held) + spare) * PAGE_BYTES
    for page in held:
        assert mx.array_equal(mx.array(list(store.save(page))), mx.array(page_of(page)))
