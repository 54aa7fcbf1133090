"""Engines that draft with a head: the same answers, with every other feature."""

import json
from dataclasses import replace
from functools import cache
from random import Random

import mlx.core as mx
import pytest

from launcher.engine.core.warmup import warm_up
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.sample import structured_output
from launcher.engine.sample.batch_sampler import BatchSampler
from launcher.engine.spec_decode.block_proposer import BlockRunner
from tests.engine.test_grammar_masks import grammar_engine, schema_request
from tests.engine.test_lora import write_adapter
from tests.support import heads
from tests.support.plans import engine_for, plan_for, run, tokens_of, watch

SETTINGS = {"batch.prefill_step": 64, "model.draft_tokens": 3}
CARD = SamplingParams(
    temperature=1.0, top_p=0.95, top_k=20, presence_penalty=1.5, seed=3, logprobs=0
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """`folders(case)` writes a model and its head once, and returns both folders."""

    @cache
    def write(case):
        root = tmp_path_factory.mktemp(case)
        return heads.write_target(root / "model", case), heads.write_head(root / "head", case)

    return write


def prompt(length, seed=0):
    return Random(seed).choices(range(10, 250), k=length)


def with_head(folders, case, overrides=None):
    model, head = folders(case)
    engine = engine_for(model, {**SETTINGS, "model.draft": str(head), **(overrides or {})})
    engine.overlap = True  # as on a GPU
    return engine


def assert_same_answers(actual, expected):
    for outputs, reference in zip(actual.values(), expected.values(), strict=True):
        assert tokens_of(outputs) == tokens_of(reference)
        assert [output.token.logprob for output in outputs] == pytest.approx(
            [output.token.logprob for output in reference], abs=2e-3
        )


def draft_logits(engine, requests):
    """Run requests, and return every row of logits that the head computes."""
    engine.scheduler.spec_scheduler.ignore_times()  # so that drafting begins at the same step
    runner = engine.executor.proposer.runner
    rows = []
    name = "fill" if isinstance(runner, BlockRunner) else "predict"
    call = getattr(runner, name)

    def record(*args):
        result = call(*args)
        rows.append(result if name == "fill" else result.logits)
        return result

    setattr(runner, name, record)
    outputs = run(engine, requests)
    delattr(runner, name)
    return mx.concatenate(rows), outputs


@pytest.mark.parametrize(
    "case",
    [
        "qwen",
        *(pytest.param(case, marks=pytest.mark.e2e) for case in ("gemma", "glm", "dflash")),
        *(pytest.param(case, marks=pytest.mark.slow) for case in ("qwen-experts", "glm-5")),
    ],
)
def test_a_batch_gets_the_same_answers_with_accepted_and_rejected_drafts(folders, case):
    requests = [
        Request(0, prompt(245), 30, SamplingParams(logprobs=0)),  # it crosses into a new page
        Request(1, prompt(70, 1), 20, CARD),
        Request(2, prompt(1, 2), 25, SamplingParams(logprobs=0)),
    ]
    engine = with_head(folders, case)
    assert_same_answers(
        run(engine, requests, every=3), run(engine_for(folders(case)[0], SETTINGS), requests)
    )
    counts = engine.executor.counts
    assert 0 < counts["accepted_drafts"] < counts["drafts"] < counts["draft_tokens"]


@pytest.mark.e2e
def test_sampled_drafts_are_accepted_more_often_and_change_no_answer(tmp_path, monkeypatch):
    model, head = heads.write_agreeing_pair(tmp_path)
    requests = [Request(n, prompt(9, n), 40, replace(CARD, seed=n)) for n in range(4)]
    expected = run(engine_for(model, SETTINGS), requests)

    def accepted_per_draft():
        engine = engine_for(model, {**SETTINGS, "model.draft": str(head)})
        assert_same_answers(run(engine, requests), expected)
        counts = engine.executor.counts
        return counts["accepted_tokens"] / counts["drafts"]

    def greedy(_sampler, logits, *_, **__):
        return logits.argmax(axis=-1)

    with_sampling = accepted_per_draft()
    monkeypatch.setattr(BatchSampler, "sample_drafts", greedy)
    assert with_sampling > 1.5 * accepted_per_draft()


@pytest.mark.e2e
@pytest.mark.parametrize("case", ["qwen", pytest.param("dflash", marks=pytest.mark.slow)])
def test_an_adapter_answers_alike_with_a_head(folders, tmp_path, case):
    model, _ = folders(case)
    write_adapter(tmp_path, model)
    adapter = {"model.adapter": str(tmp_path)}
    requests = [Request(0, prompt(30), 25, SamplingParams(logprobs=0)), Request(1, [9], 25, CARD)]
    engine = with_head(folders, case, adapter)
    expected = run(engine_for(model, SETTINGS | adapter), requests)
    assert_same_answers(run(engine, requests), expected)
    assert engine.executor.counts["accepted_tokens"]
    with pytest.raises(AssertionError):
        assert_same_answers(run(with_head(folders, case), requests), expected)


@pytest.mark.e2e
def test_a_sequence_that_stops_among_accepted_drafts_leaves_the_right_state(tmp_path):
    model, head = heads.write_agreeing_pair(tmp_path, mixing=0.3)
    plain = engine_for(model, SETTINGS | {"prompt_cache.enabled": False})
    engine = engine_for(model, {**SETTINGS, "model.draft": str(head)})
    steps = watch(engine)
    num_cut_short = 0
    for seed in range(8):
        request = Request(0, prompt(20, seed), 8, replace(CARD, seed=seed))
        last_token = tokens_of(run(plain, [request])[0])[-1]
        request = replace(request, max_tokens=30, stop_tokens=frozenset([last_token]))
        outputs = run(engine, [request])
        assert_same_answers(outputs, run(plain, [request]))
        tokens = [*request.prompt, *tokens_of(outputs[0])]
        (last,) = [step.scheduled_seqs for step in steps if step.scheduled_seqs][-1]
        num_cut_short += last.position + 2 < len(tokens) <= last.position + last.length
        follow_up = Request(1, [*tokens, 9], 3, CARD)
        steps.clear()
        outputs = run(engine, [follow_up])
        assert steps[0].scheduled_seqs[0].position == len(tokens) - 1  # the rest was reused
        assert_same_answers(outputs, run(plain, [follow_up]))
    assert num_cut_short


@pytest.mark.e2e
@pytest.mark.slow_unless("qwen")
@pytest.mark.parametrize("case", ["qwen", "gemma", "dflash"])
@pytest.mark.parametrize("kv", [{"kv.bits": 8}, {"kv.max_size": 32}], ids=["bits", "window"])
def test_quantized_and_limited_kv(folders, case, kv):
    requests = [Request(n, prompt(250, n), 40, SamplingParams(logprobs=0)) for n in range(2)]
    engine = with_head(folders, case, kv)
    expected = run(engine_for(folders(case)[0], SETTINGS | kv), requests)
    for outputs, reference in zip(run(engine, requests).values(), expected.values(), strict=True):
        assert tokens_of(outputs) == tokens_of(reference)
    assert engine.executor.counts["accepted_tokens"]


@pytest.mark.e2e
def test_verifications_follow_one_another_without_a_new_schedule(folders):
    engine = with_head(folders, "qwen")
    steps = watch(engine)
    schedule = engine.scheduler.schedule
    scheduled_at = []
    engine.scheduler.schedule = lambda now: scheduled_at.append(len(steps)) or schedule(now)
    requests = [Request(n, prompt(230 + n, n), 60, SamplingParams(logprobs=0)) for n in range(2)]
    expected = run(engine_for(folders("qwen")[0], SETTINGS), requests)
    assert_same_answers(run(engine, requests), expected)
    verifications = [index for index, step in enumerate(steps) if drafts(step)]
    assert len(set(verifications) - set(scheduled_at)) > 0.6 * len(verifications)
    depths_at_page_end = {
        seq.num_draft_tokens
        for step in steps
        for seq in step.scheduled_seqs
        if seq.sampling_state and 252 < seq.position < 256
    }
    assert depths_at_page_end == {3}  # the next page came early


@pytest.mark.e2e
def test_an_assistant_never_reads_a_page_that_has_left_the_window(folders):
    # With a window of 24, the first page is freed when the token at position 279 is the next input.
    engine = with_head(folders, "gemma", {"prompt_cache.enabled": False})
    for length in range(273, 280):
        assert len(run(engine, [Request(length, prompt(length), 10)])[length]) == 10


@pytest.mark.e2e
@pytest.mark.parametrize("case", ["qwen", "dflash"])
def test_the_head_drafts_alike_after_a_hit_in_the_prompt_cache(folders, case):
    request = Request(0, prompt(100), 10)
    engine = with_head(folders, case)
    cold, _ = draft_logits(engine, [request])
    warm, outputs = draft_logits(engine, [request])
    assert outputs[0][0].cached_tokens > 90
    assert mx.allclose(warm, cold, atol=1e-4)


@pytest.mark.e2e
def test_the_heads_state_comes_back_from_the_disk(folders, tmp_path):
    disk = {"prompt_cache.disk": "64MiB", "prompt_cache.dir": str(tmp_path)}
    request = Request(0, prompt(600), 10)
    first = with_head(folders, "qwen", disk)
    first.overlap = False  # with it, the step at which drafting begins depends on the disk's timing
    cold, _ = draft_logits(first, [request])
    first.flush()
    second = with_head(folders, "qwen", disk)
    second.overlap = False
    warm, outputs = draft_logits(second, [request])
    assert outputs[0][0].cached_tokens >= 512
    assert mx.allclose(warm, cold, atol=1e-4)


@pytest.mark.e2e
def test_a_preempted_request_goes_on_drafting(folders):
    model, _ = folders("qwen")
    requests = [Request(n, prompt(120), 150, SamplingParams(logprobs=0)) for n in range(2)]
    spec = with_head(folders, "qwen").scheduler.capacity.costs.model_spec
    budget = spec.cache_bytes(512, 1) + spec.cache_bytes(256, 1)
    engine = with_head(folders, "qwen", {"kv.budget": budget, "prompt_cache.enabled": False})
    assert_same_answers(run(engine, requests), run(engine_for(model, SETTINGS), requests))
    assert engine.scheduler.queue.counts["pauses"]


@pytest.mark.e2e
def test_a_grammar_holds_whatever_the_head_guesses(folders, monkeypatch):
    monkeypatch.setattr(structured_output, "MASK_WAIT_SECONDS", 60)
    model, head = folders("qwen")
    favoured = {"type": "string", "pattern": "^[&']{30}$"}  # the characters of tokens 5 and 6
    requests = [schema_request(model, 0), schema_request(model, 1, favoured)]
    engine = grammar_engine(model, {**SETTINGS, "model.draft": str(head)})
    expected = run(grammar_engine(model, SETTINGS), requests)
    for outputs, reference in zip(run(engine, requests).values(), expected.values(), strict=True):
        assert tokens_of(outputs) == tokens_of(reference)
    assert 0 < engine.executor.counts["accepted_tokens"] < engine.executor.counts["draft_tokens"]


@pytest.mark.e2e
@pytest.mark.parametrize("case", ["qwen", pytest.param("dflash", marks=pytest.mark.slow)])
def test_the_ledger_covers_what_a_head_allocates_and_all_of_it_is_freed(folders, case):
    settings = {"allocator.cache_limit": 0, "prompt_cache.enabled": False, "batch.parallel": 20}
    engine = with_head(folders, case, settings)
    model, head = folders(case)
    head_bytes = plan_for(model, {"model.draft": str(head)}).fit.head_work_bytes
    weights_bytes = engine.executor.allocator.weights_bytes
    for number in range(18):  # too many to speculate at first, so the backlog fills
        engine.add(Request(number, prompt(70 if number < 2 else 2), 40 if number < 2 else 20))
    while engine.busy:
        before = engine.stats()
        mx.reset_peak_memory()
        engine.step()
        mx.synchronize()
        after = engine.stats()
        promised = max(stats.reserved_bytes + stats.padding_bytes for stats in (before, after))
        assert after.peak_bytes - weights_bytes <= promised + head_bytes
    assert engine.executor.counts["drafts"]
    assert mx.get_active_memory() - weights_bytes < 20_000


@pytest.mark.e2e
def test_the_warm_up_drafts_however_slow_its_steps_are(folders):
    engine = with_head(folders, "qwen", {"batch.parallel": 2, "batch.prefill_step": 4})
    steps = watch(engine)
    engine.clock = lambda: sum(1 + 99 * drafts(step) for step in steps)
    warm_up(engine)
    assert sum(map(drafts, steps)) > 20


def drafts(step):
    return any(seq.num_draft_tokens for seq in step.scheduled_seqs)


@pytest.mark.e2e
def test_prompt_logprobs_fill_the_heads_kv_too(folders):
    engine = with_head(folders, "qwen", {"prompt_cache.enabled": False})
    plain, _ = draft_logits(engine, [Request(0, prompt(100), 10)])
    scored, _ = draft_logits(engine, [Request(1, prompt(100), 10, prompt_logprobs=True)])
    assert mx.allclose(scored, plain, atol=1e-4)


@pytest.mark.e2e
def test_a_head_inside_the_checkpoint_drafts_as_it_does_from_a_folder(folders, tmp_path):
    model, _ = folders("qwen")
    head = heads.write_head(tmp_path / "head", "qwen", bits=4)
    inside = heads.put_inside(tmp_path / "inside", model, head)
    config = json.loads((inside / "config.json").read_text())
    quantization = {"quantization": {"group_size": 32, "bits": 8}}  # the head's own bits differ
    (inside / "config.json").write_text(json.dumps(config | quantization))
    requests = [Request(0, prompt(20), 10)]
    expected, _ = draft_logits(engine_for(model, SETTINGS | {"model.draft": str(head)}), requests)
    assert mx.array_equal(draft_logits(engine_for(inside, SETTINGS), requests)[0], expected)
    engine = engine_for(inside, SETTINGS | {"model.mtp": False})
    run(engine, requests)
    assert not engine.executor.counts["drafts"]
