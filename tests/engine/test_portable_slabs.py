"""In any order of events, slabs keep their pages' contents and stay within their allowance."""

from itertools import count

import mlx.core as mx
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.engine.backends.portable.pages import PageStore
from launcher.engine.model.cache_specs import Heads, LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS, KVCacheGroup

LAYERS = 3
HEADS = Heads(1, 32, mx.float32)
PAGE_BYTES = LAYERS * 2 * 32 * 4 * PAGE_TOKENS
KINDS = ["join", "join", "share", "grow", "slide", "rest", "leave", "allow", "step", "step"]
EVENTS = st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 23)), min_size=25, max_size=40)


def page_of(number):
    """Return a page whose contents identify the page and the layer."""
    return [[mx.full((1, 1, PAGE_TOKENS, 32), number + layer / 4)] * 2 for layer in range(LAYERS)]


@settings(max_examples=40)
@given(EVENTS, st.sampled_from([FULL_ATTENTION, KVCacheGroup(window=300)]))
def test_pages_keep_their_contents_within_the_allowance(events, pool):
    store = PageStore([LayerCacheSpec("attention", pool, HEADS, HEADS)] * LAYERS)
    page_ids = count()
    spare = 12
    running = []
    cached = []
    allocated = set()
    for kind, draw in events:
        index = draw % len(running) if running else None
        if kind == "join" or index is None:
            running += [
                tuple(next(page_ids) for _ in range(1 + draw % 3)) for _ in range(1 + draw // 12)
            ]
        elif kind == "share":
            running.append((*running[index][:-1], next(page_ids)))
        elif kind == "grow":
            running[index] += (next(page_ids),)
        elif kind == "slide" and pool.window:
            running[index] = (NULL_BLOCK,) * (len(running[index]) - 1) + running[index][-1:]
        elif kind == "rest":
            cached = [running.pop(index), *cached[:2]]
        elif kind == "leave":
            del running[index]
        elif kind == "allow":
            spare = draw
        live = {page for table in running + cached for page in table} - {NULL_BLOCK}
        store.free(allocated - live)
        store.allocate_padded(running, spare)
        for page in live - allocated:
            store.restore(page, page_of(page))
        allocated = live
        for _ in range(1 + draw // 3 if running and kind == "step" else 0):
            context_lens = [len(table) * PAGE_TOKENS - 1 - draw * 3 for table in running]
            store.build_metadata(ForwardBatch(context_lens, [1] * len(running), True), running)
        arrays = [
            array for layer in store.slabs.arrays for parts in layer.values() for array in parts
        ]
        assert sum(array.nbytes for array in arrays) <= (len(allocated) + spare) * PAGE_BYTES
    for page in allocated:
        assert mx.array_equal(mx.array(list(store.save(page))), mx.array(page_of(page)))
