"""Drafting ahead: the device accepts draft tokens and drafts on, before the host has read them."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from launcher.engine.backends.cuda import acceptance, sampler
from launcher.engine.backends.cuda.graph import Difference, Downloader, GraphCache
from launcher.engine.model.sampling import NO_TOKEN, Acceptance
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.protocol.scheduler_output import SamplingState, ScheduledSeq
from launcher.engine.sample.batch_sampler import BatchSampler, DraftRow
from launcher.engine.sample.sampler import sample
from tests.engine.test_draft_heads import CARD, prompt
from tests.support import heads
from tests.support.cuda import device  # noqa: F401
from tests.support.plans import plan_for, run, start, tokens_of, with_kernels

pytestmark = pytest.mark.cuda

SETTINGS = {
    "model.dtype": "bfloat16",
    "model.draft_tokens": 3,
    "model.lookup_tokens": 0,
    "batch.parallel": 2,
    "batch.prefill_step": 16,
    "prompt_cache.enabled": False,
}


def test_each_sequence_is_accepted_up_to_its_first_wrong_draft():
    input_ids = mx.array([*(1, 2, 3), *(1, 2, 9, 4), *(1, 9), 1], mx.uint32)
    sampled = mx.array([*(2, 3, 4), *(2, 3, 4, 5), *(2, 1), 7], mx.uint32)
    rows, num_rejected, tokens = acceptance.accept(
        input_ids, sampled, mx.array([0, 3, 7, 9, 10]), 4
    )
    assert (rows.tolist(), num_rejected.tolist()) == ([2, 4, 7, 9], [0, 2, 1, 0])
    valid = [2, 3, 4], [2, 3], [2], [7]
    assert tokens.tolist() == [[NO_TOKEN] * (4 - len(row)) + row for row in valid]
    matrix = mx.random.normal((10, 1030), mx.bfloat16, key=mx.random.key(0))
    assert mx.array_equal(acceptance.take_rows(matrix, rows), matrix[rows])


@pytest.mark.parametrize(("dtype", "base"), [(np.int32, 1), (np.int64, 2**32)])
def test_a_graph_gets_a_table_less_what_the_device_knows(dtype, base):
    difference = Difference(np.full(9, base, dtype), mx.array([2, 5]), start=2, step=3)
    expected = [base + change for change in (0, 0, -2, 0, 0, -5, 0, 0, 0)]
    graphs = GraphCache(lambda table: table + table)
    assert graphs(difference).tolist() == [2 * value for value in expected]
    assert graphs.has_graphs
    assert difference.as_array().tolist() == expected


def test_a_download_keeps_its_slot_for_as_long_as_it_lives():
    downloader = Downloader()
    first = downloader.start(mx.arange(6.0).reshape(2, 3))
    addresses = set()
    for number in range(3):
        later = downloader.start(mx.full(5, number, mx.uint32))
        assert later.tolist() == [number] * 5
        addresses.add(later.values.ctypes.data)
        del later
    assert len(addresses) == 1
    assert first.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert downloader.start(mx.arange(20_000)).tolist() == list(range(20_000))


@pytest.mark.parametrize("implementation", [sampler.sample, sample], ids=["kernels", "mlx"])
def test_a_draft_made_ahead_is_sampled_as_if_the_host_knew_the_accepted_tokens(implementation):
    logits = mx.random.normal((3, 300), key=mx.random.key(0))
    logits[:, [7, 8, 9, 299]] = 5  # only penalties keep these from being chosen
    accepted = [7, 8, 9], [8, 9], [7]
    tokens = mx.array([[NO_TOKEN] * (3 - len(row)) + row for row in accepted], mx.uint32)
    verdict = Acceptance(mx.array([2, 4, 6]), mx.array([0, 1, 2]), tokens)

    def draft(seed, completions, positions, *more):
        params = SamplingParams(1.0, top_k=20, presence_penalty=20, seed=seed)
        states = [
            SamplingState(key, Request(key, [1, 2], sampling=params), [1, 2, *completion])
            for key, completion in enumerate(completions)
        ]
        batch_sampler = BatchSampler(implementation, 300)
        batch_sampler.prepare(states)
        rows = [
            DraftRow(ScheduledSeq([0], position, {}, True, state), 0)
            for state, position in zip(states, positions, strict=True)
        ]
        return batch_sampler.sample_drafts(logits, rows, *more).tolist()

    for seed in range(8):
        ahead = draft(seed, [[]] * 3, [4] * 3, tokens, mx.array, verdict)
        assert ahead == draft(seed, accepted, [4, 3, 2], None, mx.array)


def drafting_engine(model, head, overrides=None):
    plan = plan_for(model, {**SETTINGS, "model.draft": str(head), **(overrides or {})})
    engine, engine_info = start(with_kernels(plan))
    assert not engine_info.warnings
    engine.clock = lambda: 0.0
    return engine


def record_drafting(engine, requests):
    """Run requests. Return their tokens, each draft's logits by its place, and the ready steps."""
    proposer = engine.executor.proposer
    batch_sampler = engine.executor._sampler
    logits_by_place = {}
    ready = []

    def sample_drafts(logits, rows, pending_ids, upload, acceptance=None):
        num_rejected = (acceptance.num_rejected + 0).tolist() if acceptance else [0] * len(rows)
        for (seq, depth), count, row in zip(rows, num_rejected, (logits + 0).tolist(), strict=True):
            logits_by_place[seq.sampling_state.request.id, seq.position - count, depth] = row
        return BatchSampler.sample_drafts(
            batch_sampler, logits, rows, pending_ids, upload, acceptance
        )

    def ready_inputs(seqs):
        input_ids = type(proposer).ready_inputs(proposer, seqs)
        ready.append(input_ids is not None)
        return input_ids

    batch_sampler.sample_drafts = sample_drafts
    proposer.ready_inputs = ready_inputs
    return list(map(tokens_of, run(engine, requests).values())), logits_by_place, ready


@pytest.mark.parametrize(
    "case",
    ["qwen", *(pytest.param(case, marks=pytest.mark.slow) for case in ("gemma-small", "glm"))],
)
def test_a_head_drafts_ahead_what_it_would_have_drafted_later(tmp_path, case):
    if case == "qwen":
        model, head = heads.write_agreeing_pair(tmp_path, mixing=0.3)
    else:
        bits = 4 if case == "glm" else None
        model = heads.write_target(tmp_path / "model", case, "bfloat16", bits)
        head = heads.write_head(tmp_path / "head", case, bits)
    engine = drafting_engine(model, head)
    sampling = replace(CARD, presence_penalty=0, logprobs=None)
    requests = [Request(n, prompt(5 + n, n), 20, replace(sampling, seed=n)) for n in range(2)]
    tokens, ahead, ready = record_drafting(engine, requests)
    counts = engine.executor.counts
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]
    assert sum(ready) >= 3
    engine.executor.proposer.draft_ahead = lambda *_: None
    expected_tokens, later, ready = record_drafting(engine, requests)
    assert not any(ready)
    assert tokens == expected_tokens
    assert later == {place: ahead[place] for place in later}


@pytest.mark.slow
@pytest.mark.parametrize("kv", [{}, {"kv.max_size": 32}], ids=["whole", "window"])
def test_drafting_ahead_changes_no_answer_across_the_end_of_a_page(tmp_path, kv):
    engine = drafting_engine(*heads.write_agreeing_pair(tmp_path), kv)
    requests = [
        Request(0, prompt(240), 30, replace(CARD, logprobs=None)),
        Request(1, prompt(3), 24),
    ]
    tokens, _, ready = record_drafting(engine, requests)
    assert sum(ready) >= 3
    engine.scheduler.spec_scheduler._choose_drafts = lambda running: {}
    assert tokens == list(map(tokens_of, run(engine, requests).values()))
