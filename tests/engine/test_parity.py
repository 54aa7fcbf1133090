"""Compare the engine with mlx-lm's generation: equal tokens and log-probabilities in float32."""

import random
from dataclasses import replace
from functools import cache

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import RotatingKVCache
from mlx_lm.utils import load_model

from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.scheduling.prefixes import MIN_WAIT_TOKENS
from tests.support.models import FAMILIES
from tests.support.plans import chunks_of, engine_for, plan_for, rows_of, run, tokens_of, watch

SMALL_STEPS = {"batch.prefill_step": 32, "batch.mixed_prefill_step": 16}


def prompt(length, seed=0):
    return tuple(random.Random(seed * 1000 + length).choices(range(256), k=length))


@cache
def reference(folder, tokens, count):
    """Return the tokens and log-probabilities of mlx-lm's greedy completion."""
    steps = generate_step(mx.array(tokens), load_model(folder)[0], max_tokens=count)
    pairs = [(token, logprobs[token].item()) for token, logprobs in steps]
    return [token for token, _ in pairs], [logprob for _, logprob in pairs]


def ask(number, tokens, count, **options):
    """Return a greedy request for `count` tokens, with their log-probabilities."""
    return Request(number, tokens, count, SamplingParams(logprobs=0), **options)


def assert_same(folder, request, outputs):
    """Assert that `outputs` equal mlx-lm's completion of `request`."""
    tokens, logprobs = reference(folder, tuple(request.prompt), request.max_tokens)
    assert tokens_of(outputs) == tokens
    assert [output.token.logprob for output in outputs] == pytest.approx(logprobs, abs=2e-4)


@pytest.mark.slow_unless("dense", "sliding", "mla", "moe", "hybrid")
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_alone_and_while_sequences_join_and_leave(tiny, family, overlap):
    engine = engine_for(tiny(family), {**SMALL_STEPS, "prompt_cache.enabled": False})
    engine.overlap = overlap
    shapes = [(70, 14), (1, 30), (23, 4), (250, 12), (2, 9), (41, 6)]
    requests = [ask(n, prompt(length), count) for n, (length, count) in enumerate(shapes)]
    assert_same(tiny(family), requests[0], run(engine, requests[:1])[0])
    for every in (0, 3):
        outputs = run(engine, requests, every)
        for request in requests:
            assert_same(tiny(family), request, outputs[request.id])


@pytest.mark.parametrize("family", ["dense", "sliding", "mla", "hybrid", "mamba", "chunked"])
def test_the_prompt_cache_reuses_and_never_changes_a_completion(tiny, family):
    engine = engine_for(tiny(family), SMALL_STEPS)
    system = prompt(60)
    first = prompt(30)
    opening = ask(0, system + first, 8, boundaries=(60, 87))
    completion = tuple(tokens_of(run(engine, [opening])[0]))
    follow_ups = {
        "the same prompt": (system + first, 87),
        "the next turn": (system + first + completion + prompt(9), 97),
        "another user": (system + prompt(11), 60),
    }
    for tokens, min_cached in follow_ups.values():
        request = ask(1, tokens, 6)
        outputs = run(engine, [request])[1]
        assert min_cached // 16 * 16 <= outputs[0].cached_tokens < len(tokens)
        assert_same(tiny(family), request, outputs)
    # Pages can be cut back to a shorter prefix, and state in a slot cannot.
    request = ask(2, system[:40], 6)
    outputs = run(engine, [request])[2]
    assert outputs[0].cached_tokens == (32 if family in ("dense", "sliding", "mla") else 0)
    assert_same(tiny(family), request, outputs)


@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
def test_simultaneous_requests_share_a_prefix(tiny, family):
    requests = [ask(n, prompt(200) + (n,) * 5, 5) for n in range(3)]
    outputs = run(engine_for(tiny(family), SMALL_STEPS), requests)
    assert all(outputs[n][0].cached_tokens > 200 - MIN_WAIT_TOKENS for n in (1, 2))
    for request in requests:
        assert_same(tiny(family), request, outputs[request.id])


@pytest.mark.parametrize("family", ["dense", "sliding", "sinks", "mla", "sparse-mla", "hybrid"])
def test_sequences_that_share_full_pages_give_their_own_completions(tiny, family):
    """The sequences branch at two depths, cross a page boundary, and finish one after another."""
    engine = engine_for(tiny(family), {"batch.prefill_step": 128})
    system = prompt(300)
    deeper = system + prompt(215)
    shapes = [(deeper + prompt(3), 4), (deeper + prompt(20), 16), (system + prompt(205), 12)]
    requests = [ask(n, tokens, count) for n, (tokens, count) in enumerate(shapes)]
    outputs = run(engine, requests)
    assert [outputs[n][0].cached_tokens for n in range(3)] == [0, 512, 288]
    for request in requests:
        assert_same(tiny(family), request, outputs[request.id])


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
def test_prompt_logprobs_are_complete_even_if_the_prompt_is_cached_or_preempted(
    tiny, family, overlap
):
    engine = engine_for(tiny(family), SMALL_STEPS)
    tokens = prompt(150)
    engine.overlap = overlap
    run(engine, [ask(0, tokens, 2)])
    request = Request(1, tokens, 4, SamplingParams(logprobs=2), prompt_logprobs=True)
    engine.add(request)
    outputs = engine.step() + engine.step()
    engine.scheduler.queue.preempt(engine.scheduler.queue.running[0])
    engine.scheduler.drop_prompt_cache()
    while engine.busy:
        outputs += engine.step()
    logits = load_model(tiny(family))[0](mx.array([tokens]))[0, :-1]
    expected = (logits - mx.logsumexp(logits, axis=-1, keepdims=True)).tolist()
    scored = [token for output in outputs for token in output.prompt_tokens]
    assert [token.id for token in scored] == list(tokens[1:])
    for token, row in zip(scored, expected, strict=True):
        assert token.logprob == pytest.approx(row[token.id], abs=2e-4)
        assert [logprob for _, logprob in token.alternatives] == pytest.approx(
            sorted(row)[:-3:-1], abs=2e-4
        )
    assert_same(tiny(family), request, [output for output in outputs if output.token])


def test_a_running_request_lends_its_prefix(tiny):
    engine = engine_for(tiny())
    requests = [ask(0, prompt(80), 30), ask(1, prompt(80)[:50] + prompt(5), 5)]
    outputs = run(engine, requests, every=4)
    assert outputs[1][0].cached_tokens == 48
    for request in requests:
        assert_same(tiny(), request, outputs[request.id])


@pytest.mark.slow_unless("hybrid")
@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_preempted_request_resumes_with_the_same_completion(tiny, family, cached):
    model_spec = plan_for(tiny(family)).fit.model_spec
    cap = model_spec.cache_bytes(512, 16) + model_spec.cache_bytes(256, 16)
    engine = engine_for(tiny(family), {"kv.budget": cap, "prompt_cache.enabled": cached})
    requests = [ask(n, prompt(120, n), 150) for n in range(2)]
    outputs = run(engine, requests)
    assert engine.stats().counts["pauses"] >= 1
    for request in requests:
        assert_same(tiny(family), request, outputs[request.id])


@pytest.mark.slow_unless("hybrid")
@pytest.mark.parametrize("draft_seed", [0, 1])
@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
def test_a_draft_gives_the_same_completions_alone_and_in_a_batch(tiny, family, draft_seed):
    draft = tiny(family, seed=draft_seed)
    engine = engine_for(tiny(family), {**SMALL_STEPS, "model.draft": str(draft)})
    requests = [ask(0, prompt(230), 70), ask(1, prompt(5), 20)]
    steps = watch(engine)
    outputs = run(engine, requests, every=18)
    for request in requests:
        assert_same(tiny(family), request, outputs[request.id])
    counts = engine.stats().counts
    assert (counts["accepted_tokens"] == counts["draft_tokens"]) == (draft_seed == 0)
    assert {sum(bool(seq.num_draft_tokens) for seq in rows_of(step)) for step in steps} == {0, 1, 2}


@pytest.mark.slow_unless("hybrid")
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", ["dense", "sliding", "mla", "hybrid", "mamba", "n-gram"])
def test_lookup_gives_the_same_completions_where_it_is_right_and_where_it_is_wrong(
    tiny, family, overlap
):
    """Biases leave a few tokens to choose from, so that any three of them soon repeat."""
    options = SamplingParams(1.0, logit_bias={5: 12, 6: 10, 7: 9}, seed=3, logprobs=0)
    requests = [Request(n, prompt(225 + n), 60, replace(options, seed=n)) for n in range(2)]
    expected = run(engine_for(tiny(family)), requests)
    engine = engine_for(tiny(family), {"model.lookup_tokens": 7})
    engine.overlap = overlap
    steps = watch(engine)
    for outputs, plain in zip(run(engine, requests).values(), expected.values(), strict=True):
        assert tokens_of(outputs) == tokens_of(plain)
        assert outputs[-1].token.logprob == pytest.approx(plain[-1].token.logprob, abs=2e-4)
    counts = engine.stats().counts
    assert counts["draft_tokens"] > counts["accepted_tokens"] > 10
    num_prefilled = sum(length for step in steps for length in chunks_of(step))
    assert (num_prefilled > 224 + 225) == (family == "n-gram")  # its state is outside any layer
    follow_up = ask(2, (*requests[1].prompt, *tokens_of(expected[1]), 9), 3)
    assert_same(tiny(family), follow_up, run(engine, [follow_up])[2])


@pytest.mark.slow_unless("dense")
@pytest.mark.parametrize("option", [{"kv.bits": 8}, {"kv.max_size": 32}])
@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
def test_kv_options_keep_batching_and_do_not_depend_on_chunks(tiny, family, option):
    requests = [ask(n, prompt(length), 10) for n, length in enumerate((90, 7, 40))]
    requests += [ask(3 + n, prompt(600) + prompt(9, n), 4) for n in range(2)]
    singly = {"batch.parallel": 1, "prompt_cache.enabled": False}
    alone = run(engine_for(tiny(family), option | singly), requests)
    engine = engine_for(tiny(family), {**option, **SMALL_STEPS})
    assert engine.scheduler.config.batch.parallel == 8
    together = run(engine, requests)
    for number in alone:
        assert tokens_of(together[number]) == tokens_of(alone[number])
    logprobs = [output.token.logprob for output in alone[0]]
    assert logprobs != pytest.approx(reference(tiny(family), prompt(90), 10)[1], abs=1e-6)


def test_a_bounded_cache_matches_mlx_lms_when_that_prefills_token_by_token(tiny):
    """In a larger chunk, mlx-lm's mask hides the first tokens that its cache keeps."""
    request = ask(0, prompt(90), 10)
    model = load_model(tiny())[0]
    caches = [RotatingKVCache(32, keep=4) for _ in model.layers]
    steps = generate_step(
        mx.array(request.prompt), model, max_tokens=10, prompt_cache=caches, prefill_step_size=1
    )
    expected = [logprobs[token].item() for token, logprobs in steps]
    outputs = run(engine_for(tiny(), {"kv.max_size": 32}), [request])[0]
    assert [output.token.logprob for output in outputs] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(("neighbours", "batches"), [(3, True), (4, True), (30, False)])
@pytest.mark.long
def test_state_that_grows_over_the_first_tokens_fails_no_step(tiny, neighbours, batches):
    folder = tiny("n-gram", emb_neighbor_num=neighbours)
    engine = engine_for(folder, {"prompt_cache.enabled": False})
    requests = [ask(n, prompt(length, n), 6) for n, length in enumerate((9, 1, 2, 3, 1, 4))]
    steps = watch(engine)
    for every in (0, 1):
        outputs = run(engine, requests, every)
        for request in requests:
            assert_same(folder, request, outputs[request.id])
    assert max(len(rows_of(step)) for step in steps) == (6 if batches else 1)


def test_a_drafts_experts_are_widened_where_only_float32_runs(tiny):
    draft = {"model.draft": str(tiny("moe", dtype="bfloat16"))}
    engine = engine_for(tiny(), draft)
    request = ask(0, prompt(9), 8)
    assert_same(tiny(), request, run(engine, [request])[0])
    assert engine.stats().counts["draft_tokens"]
    narrow = plan_for(tiny(), draft | {"model.dtype": "bfloat16"})
    assert "draft model's unquantized experts" in narrow.model.problem


def test_a_model_that_is_its_own_draft_keeps_its_kv_settings_to_itself(tiny):
    engine = engine_for(tiny(), {"model.draft": str(tiny()), "kv.max_size": 64})
    request = ask(0, prompt(9), 8)
    assert_same(tiny(), request, run(engine, [request])[0])
    assert engine.stats().counts["draft_tokens"]


def test_a_model_that_cannot_batch_runs_one_at_a_time(tiny):
    plan = plan_for(tiny("chunked"), {"batch.parallel": 8})
    assert plan.settings.batch.parallel == 1
    assert "cannot batch" in plan.merged["batch.parallel"].where
