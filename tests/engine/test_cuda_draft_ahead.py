"""Drafting ahead: the device accepts draft tokens and drafts on, before the host has read them."""

from dataclasses import replace
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from launcher.engine.backends.cuda import acceptance, sampler
from launcher.engine.backends.cuda.graph import Difference, Downloader, GraphCache
from launcher.engine.model.sampling import NO_TOKEN, Acceptance
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.protocol.scheduler_output import SamplingState, ScheduledSeq
from launcher.engine.sample import structured_output
from launcher.engine.sample.batch_sampler import BatchSampler, DraftRow
from launcher.engine.sample.sampler import sample
from tests.engine.test_draft_heads import CARD, prompt
from tests.engine.test_grammar_masks import processor_for, schema_request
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
def test_drafts_made_ahead_are_sampled_as_if_the_host_knew_all_tokens_before(implementation):
    logits = mx.random.normal((3, 300), key=mx.random.key(0))
    logits[:, [7, 8, 9, 299]] = 5  # only penalties keep these from being chosen
    accepted = [7, 8, 9], [8, 9], [7]
    tokens = mx.array([[NO_TOKEN] * (5 - len(row)) + row for row in accepted], mx.uint32)
    verdict = Acceptance(mx.array([2, 4, 6]), mx.array([0, 1, 2]), tokens)

    def prepared(seed, completions):
        """Return a sampler, and the sequences at the last token of these completions."""
        params = SamplingParams(1.0, top_k=20, presence_penalty=20, seed=seed)
        states = [
            SamplingState(key, Request(key, [1, 2], sampling=params), [1, 2, *completion])
            for key, completion in enumerate(completions)
        ]
        batch_sampler = BatchSampler(implementation, 300)
        batch_sampler.prepare(states)
        return batch_sampler, [
            ScheduledSeq([0], len(state.tokens) - 1, {}, True, state, 3) for state in states
        ]

    for seed in range(4):
        batch_sampler, seqs = prepared(seed, [[]] * 3)
        all_accepted = [seq._replace(position=seq.position + 3) for seq in seqs]
        sample_ahead = batch_sampler.chain_sampler(all_accepted, verdict, mx.array)
        completions = accepted
        drafts = []
        for _ in range(3):
            drafts.append(sample_ahead(logits, drafts))
            batch_sampler, seqs = prepared(seed, completions)
            rows = [DraftRow(seq, 0) for seq in seqs]
            expected = batch_sampler.sample_drafts(logits, rows, None, mx.array).tolist()
            assert (drafts[-1] + 0).tolist() == expected
            completions = [[*row, token] for row, token in zip(completions, expected, strict=True)]


def drafting_engine(model, head, overrides=None):
    plan = plan_for(model, {**SETTINGS, "model.draft": str(head), **(overrides or {})})
    engine, engine_info = start(with_kernels(plan))
    assert not engine_info.warnings
    engine.clock = lambda: 0.0
    return engine


def record_drafting(engine, requests):
    """Run requests. Return their tokens, each draft's logits by its place, and the ready steps."""
    engine.scheduler.spec_scheduler.ignore_times()  # so that drafting begins at the same step
    proposer = engine.executor.proposer
    logits_by_place = {}
    ready = []

    def draft(seqs, prediction, depth, sample, num_rejected=None):
        counts = [0] * len(seqs) if num_rejected is None else (num_rejected + 0).tolist()

        def record(logits, drafts):
            for seq, count, row in zip(seqs, counts, (logits + 0).tolist(), strict=True):
                request_id = seq.sampling_state.request.id
                if len(drafts) < seq.num_draft_tokens:
                    logits_by_place[request_id, seq.position - count, len(drafts)] = row
            return sample(logits, drafts)

        return type(proposer)._draft(proposer, seqs, prediction, depth, record, num_rejected)

    def ready_inputs(seqs):
        input_ids = type(proposer).ready_inputs(proposer, seqs)
        ready.append(input_ids is not None)
        return input_ids

    proposer._draft = draft
    proposer.ready_inputs = ready_inputs
    outputs = run(engine, requests)
    del proposer._draft, proposer.ready_inputs
    return list(map(tokens_of, outputs.values())), logits_by_place, ready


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
    # A request that joins has nothing drafted for its first step, while the other has.
    staggered = run(engine, requests, every=4)
    engine.executor.proposer.draft_ahead = lambda *_: None
    expected_tokens, later, ready = record_drafting(engine, requests)
    assert not any(ready)
    assert tokens == expected_tokens
    assert later == {place: ahead[place] for place in later}
    engine.scheduler.spec_scheduler._choose_drafts = lambda running: {}
    assert staggered == run(engine, requests, every=4)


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


def test_drafting_ahead_changes_no_answer_with_quantized_kv(tmp_path):
    engine = drafting_engine(*heads.write_agreeing_pair(tmp_path, mixing=0.3), {"kv.bits": 8})
    (head_store,) = engine.executor.proposer.runner.stores
    assert head_store.layer.quantization and head_store.uses_kernels
    requests = [Request(0, prompt(6), 14, replace(CARD, logprobs=None)), Request(1, prompt(3), 14)]
    tokens, _, ready = record_drafting(engine, requests)
    assert sum(ready) >= 2 and engine.executor.counts["accepted_tokens"]
    engine.scheduler.spec_scheduler._choose_drafts = lambda running: {}
    assert tokens == list(map(tokens_of, run(engine, requests).values()))


@pytest.mark.slow
@pytest.mark.parametrize("event", ["cancel", "preempt", "failed step", "recalled loan"])
def test_an_event_while_the_head_drafts_ahead_changes_no_answer(tmp_path, recovery, event):
    """The last request goes on from what the first has left in the prompt cache."""
    engine = drafting_engine(*heads.write_agreeing_pair(tmp_path), {"prompt_cache.enabled": True})
    scheduler = engine.scheduler
    proposer = engine.executor.proposer
    scheduler.spec_scheduler.ignore_times()
    sampling = replace(CARD, logprobs=None)
    requests = [Request(n, prompt(5 + n, n), 20, replace(sampling, seed=n)) for n in range(2)]
    for request in requests:
        engine.add(request)
    engine.loan_bytes = 2**20
    outputs = []
    while not proposer._ahead:
        outputs += engine.step()
    if event == "cancel":
        engine.cancel(0)
    elif event == "preempt":
        scheduler.spec_scheduler.rollback()
        scheduler.queue.preempt(scheduler.queue.running[0])
        scheduler.can_continue_decode = False
    elif event == "failed step":
        with mock.patch.object(proposer, "draft_ahead", side_effect=ValueError):
            outputs += engine.step()
        assert engine.executor.counts["failed_steps"] == 1
    else:
        engine.loan_bytes = 0
    while engine.busy:
        outputs += engine.step()
    answers = [tokens_of(out for out in outputs if out.request_id == n) for n in range(2)]
    requests.append(Request(2, [*requests[0].prompt, *answers[0], 7], 8, sampling))
    answers.append(tokens_of(run(engine, requests[2:])[2]))
    assert [len(answer) for answer in answers[1:]] == [20, 8]

    scheduler.drop_prompt_cache()
    scheduler.spec_scheduler._choose_drafts = lambda running: {}
    expected = list(map(tokens_of, run(engine, requests).values()))
    if event == "cancel":
        del expected[0][len(answers[0]) :]
    assert answers == expected


@pytest.mark.slow
def test_a_grammar_and_a_stop_hold_while_the_head_drafts_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(structured_output, "MASK_WAIT_SECONDS", 60)
    model, head = heads.write_agreeing_pair(tmp_path)
    engine = drafting_engine(model, head, {"prompt_cache.enabled": True})
    engine.use_vocabulary(processor_for(model).vocabulary)
    schema = {"type": "string", "pattern": "^[ -!#-Z]{20}$"}
    requests = [schema_request(model, n, schema, logprobs=2) for n in range(2)]
    tokens, _, ready = record_drafting(engine, requests)
    assert sum(ready) >= 3
    engine.scheduler.spec_scheduler._choose_drafts = lambda running: {}
    outputs = run(engine, requests).values()
    assert tokens == list(map(tokens_of, outputs))
    assert {output[-1].finish for output in outputs} == {"stop"}
