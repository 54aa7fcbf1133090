"""Sequences that share a long prefix read it once, and get the answers that they get alone."""

from collections import Counter
from dataclasses import replace
from functools import partial

import mlx.core as mx
import pytest

from launcher.engine.backends.portable import attention, page_views, shared_prefix
from launcher.engine.protocol.request import Request
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from tests.engine.test_draft_heads import CARD, SETTINGS, assert_same_answers
from tests.engine.test_parity import ask, assert_same, prompt
from tests.engine.test_portable_batching import decoding
from tests.support import heads
from tests.support.cuda import relative_error
from tests.support.plans import engine_for, run

GQA_8 = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 64}


@pytest.fixture
def fused_calls(monkeypatch):
    """Choose as on Metal, and count the fused calls without a mask, by their query heads and keys.

    One page passes for a long prefix.
    """
    calls = Counter()
    fused = mx.fast.scaled_dot_product_attention

    def counted(queries, keys, values, **options):
        if options.keys() == {"scale"}:
            calls[queries.shape[1:3], keys.shape[2]] += 1
        return fused(queries, keys, values, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", counted)
    monkeypatch.setattr(shared_prefix, "_HAS_SPLIT_KERNEL", True)
    monkeypatch.setattr(shared_prefix, "MIN_SHARED_TOKENS", 256)
    return calls


def record_readers(monkeypatch):
    """Return a list that gets the number of rows in each read of a shared prefix from now on."""
    readers = []
    attend = page_views.attend_to_prefix
    monkeypatch.setattr(
        page_views, "attend_to_prefix", lambda q, *rest: readers.append(len(q)) or attend(q, *rest)
    )
    return readers


def test_eight_agents_take_one_fused_call_for_their_prefix(tiny, fused_calls):
    """They lie in two slabs. In the second step each checks a draft token."""
    engine = engine_for(tiny(**GQA_8, num_hidden_layers=1))
    run(engine, [ask(9, prompt(258), 1)])
    decoding(engine, [5] * 7 + [600], steps=2, prefix=prompt(258))
    seqs = engine.scheduler.queue.running
    (store,) = engine.executor.runner.stores
    assert len({store.lane_of(seq.block_table[store.layer.pool])[:2] for seq in seqs}) > 1
    fused_calls.clear()
    engine.step()
    assert fused_calls == {((8 * 16, 1), 256): 1}

    with_drafts = [
        ScheduledSeq([5], seq.num_computed_tokens, seq.block_table, True, None, 1) for seq in seqs
    ]
    forward = engine.executor.runner.forward
    fused_calls.clear()
    logits = forward(with_drafts, mx.array([5] * 16)).logits
    assert fused_calls == {((16 * 16, 1), 256): 1}
    solo = [forward([seq], mx.array([5] * seq.length)).logits for seq in with_drafts]
    assert mx.allclose(logits, mx.concatenate(solo), atol=1e-4)


def test_prefill_chunks_reserve_no_scores_so_each_reads_the_prefix_itself(
    tiny, fused_calls, monkeypatch
):
    engine = engine_for(tiny(num_hidden_layers=1))
    run(engine, [ask(9, prompt(258), 1)])
    decoding(engine, [5, 6], steps=2, prefix=prompt(258))
    readers = record_readers(monkeypatch)
    for tokens in ([5], [5, 6]):
        seqs = engine.scheduler.queue.running
        batch = [
            ScheduledSeq(tokens, seq.num_computed_tokens, seq.block_table, True) for seq in seqs
        ]
        mx.eval(engine.executor.runner.forward(batch).logits)
    assert readers == [2]  # of the decode step


@pytest.mark.e2e
@pytest.mark.slow_unless("hybrid")
@pytest.mark.parametrize("family", ["dense", "sinks", "hybrid"])
def test_agents_that_come_and_go_get_their_solo_answers(tiny, family, fused_calls):
    model = tiny(family, **GQA_8)
    shapes = [(9, 20), (12, 6), (250, 14), (5, 16), (30, 18), (7, 18), (3, 18)]
    requests = [
        ask(n, (*prompt(270), *prompt(length, n + 1)), count, boundaries=(270,))
        for n, (length, count) in enumerate(shapes)
    ]
    outputs = run(engine_for(model), requests)
    assert fused_calls
    for request in requests:
        assert_same(model, request, outputs[request.id])


@pytest.mark.e2e
@pytest.mark.slow_unless("qwen-experts")
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("case", ["qwen-experts", "gemma", "gemma-small", "glm", "dflash"])
def test_agents_get_the_same_answers_with_a_head(tmp_path, fused_calls, monkeypatch, case, bits):
    monkeypatch.setattr(shared_prefix, "_SPLIT_HEAD_SIZES", (32, 64))
    model = heads.write_target(tmp_path / "model", case)
    head = heads.write_head(tmp_path / "head", case)
    settings = SETTINGS | ({"kv.bits": bits} if bits else {})
    requests = [
        Request(n, (*prompt(270), *prompt(5 + n, 1)), 16, replace(CARD, seed=n), boundaries=(270,))
        for n in range(6)
    ]
    expected = run(engine_for(model, settings), requests)
    fused_calls.clear()
    engine = engine_for(model, settings | {"model.draft": str(head)})
    assert_same_answers(run(engine, requests), expected)
    assert engine.executor.counts["accepted_tokens"]
    assert bool(fused_calls) == (not bits and case != "glm")


@pytest.mark.parametrize("bits", [None, pytest.param(8, marks=pytest.mark.e2e)])
def test_two_shared_prefixes_are_merged(tiny, fused_calls, monkeypatch, bits):
    """All sequences share the first page, and two of them the second."""
    engine = engine_for(tiny(num_hidden_layers=1), {"kv.bits": bits} if bits else {})
    first, both = prompt(256), (*prompt(256), *prompt(256, 1))
    decoding(engine, [7], prefix=first)
    decoding(engine, [5, 6], steps=20, first=1, prefix=both)
    batch = [
        ScheduledSeq([5], seq.num_computed_tokens, seq.block_table, True)
        for seq in engine.scheduler.queue.running
    ]
    readers = record_readers(monkeypatch)
    forward = engine.executor.runner.forward
    logits = forward(batch).logits
    assert readers == [3, 2]
    assert not fused_calls  # there are too few queries
    assert mx.allclose(logits, mx.concatenate([forward([seq]).logits for seq in batch]), atol=1e-4)


@pytest.mark.parametrize(("num_rows", "calls"), [(4, []), (5, [40]), (17, [68, 68])])
def test_each_fused_call_fits_metals_split_kernel_and_is_accurate(fused_calls, num_rows, calls):
    """In 16 bits, with scores so far from zero that a rounded log-sum-exp would show."""
    mx.random.seed(0)
    normal = partial(mx.random.normal, dtype=mx.bfloat16)
    queries = normal((num_rows, 16, 1, 64)) + 1
    prefix = [normal((1, 2, 2048, 64)) + 1, normal((1, 2, 2048, 64)) + 1]
    lanes = [normal((num_rows, 2, 500, 64)) + 1, normal((num_rows, 2, 500, 64)) - 1]
    attend = partial(attention.attend, scale=0.125, mask=None, sinks=None, quantization=None)
    over_prefix = shared_prefix.attend_to_prefix(queries, prefix, 0.125, None)
    assert [count // 2 for (count, _), _ in fused_calls.elements()] == calls
    wide = [[part.astype(mx.float32) for part in piece] for piece in (prefix, lanes)]
    expected = attend(queries.astype(mx.float32), wide)
    assert relative_error(attend(queries, [lanes], prefix=over_prefix), expected) < 0.01
