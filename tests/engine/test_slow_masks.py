"""A grammar that is slow to compile or to mask costs only its own request time."""

import threading
import time
from array import array
from dataclasses import replace

import pytest

from launcher.engine.protocol.request import Request
from launcher.engine.sample import structured_output
from launcher.engine.scheduling import grammar_matchers
from launcher.engine.scheduling.grammar_matchers import GrammarMatcher
from launcher.memory.grammars import Grammar, matcher_bytes
from launcher.text.grammar.builder import GrammarBuilder
from launcher.text.grammar.matcher import BYTE_VOCABULARY, BackgroundConsumer, TokenTables
from launcher.text.grammar.vocabulary import Vocabulary
from tests.engine.test_grammar_masks import grammar_engine, schema_request
from tests.support.plans import run, tokens_of

REPEATING = {"type": "array", "items": {"enum": ["abcdefg", 1]}, "minItems": 8, "maxItems": 8}
LONG_STRING = {"type": "string", "minLength": 300, "maxLength": 300}


def unconstrained_request(folder, number):
    return replace(schema_request(folder, number, None), max_tokens=60, stop_tokens=frozenset())


@pytest.fixture
def block_mask(monkeypatch):
    """block_mask(n) makes the nth mask wait until the event that it returns is set."""
    release = threading.Event()
    compute_masks = GrammarMatcher._compute_masks

    def install(number):
        calls = []

        def blocking(matcher, *arguments):
            calls.append(matcher)
            if len(calls) == number:
                release.wait(60)
            return compute_masks(matcher, *arguments)

        monkeypatch.setattr(GrammarMatcher, "_compute_masks", blocking)
        return release

    yield install
    release.set()


@pytest.mark.slow_unless("overlap")
@pytest.mark.parametrize("family", ["dense", "sliding", "moe", "hybrid"])
@pytest.mark.parametrize("mode", ["plain", "overlap", "lookup", "draft"])
@pytest.mark.long
def test_others_finish_while_a_mask_is_stuck_and_every_completion_is_the_same(
    tiny, block_mask, family, mode
):
    folder = tiny(family)
    settings = {"lookup": {"model.lookup_tokens": 7}, "draft": {"model.draft": str(folder)}}
    engine = grammar_engine(folder, settings.get(mode))
    engine.overlap = mode != "plain"
    requests = [schema_request(folder, 0, REPEATING), unconstrained_request(folder, 1)]
    expected = run(engine, requests)
    late_before = engine.stats().counts["late_masks"]

    release = block_mask(5)
    outputs = {0: [], 1: []}

    def step_until_finished(number):
        while not (outputs[number] and outputs[number][-1].is_last):
            for output in engine.step():
                outputs[output.request_id].append(output)

    engine.add(requests[0])
    while engine.stats().counts["late_masks"] == late_before:
        outputs[0] += engine.step()
    engine.add(requests[1])
    if family == "hybrid":  # it resumes with a new matcher, so only its old one is stuck
        release.set()
    step_until_finished(1)
    assert family == "hybrid" or not outputs[0][-1].is_last
    release.set()
    step_until_finished(0)
    assert tokens_of(outputs[0]) == tokens_of(expected[0])
    assert tokens_of(outputs[1]) == tokens_of(expected[1])


@pytest.mark.parametrize("late_mask", [11, 13])  # where a false count changes a later token
def test_a_token_that_is_thrown_away_is_not_penalised(tiny, block_mask, monkeypatch, late_mask):
    engine = grammar_engine(tiny())
    engine.overlap = True
    strings = {"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": 6}
    request = replace(
        schema_request(tiny(), 0, strings, temperature=0.0, presence_penalty=1.5), max_tokens=60
    )
    expected = run(engine, [request])[0]
    release = block_mask(late_mask)
    mark_late = GrammarMatcher.mark_late

    def arrive_just_after(matcher):
        mark_late(matcher)
        release.set()
        matcher.masks.result(60)

    monkeypatch.setattr(GrammarMatcher, "mark_late", arrive_just_after)
    assert tokens_of(run(engine, [request])[0]) == tokens_of(expected)


def test_a_cancel_after_a_late_mask_leaves_no_wrong_recurrent_state(tiny, block_mask):
    engine = grammar_engine(tiny("hybrid"))
    engine.overlap = True
    engine.add(schema_request(tiny("hybrid"), 0, LONG_STRING, temperature=0.0))
    engine.step()
    (seq,) = engine.scheduler.queue.running
    while len(seq.tokens) < 26 or engine._pending:
        if len(seq.tokens) >= 26:
            engine.scheduler.can_continue_decode = False  # as when another request arrives
        engine.step()
    release = block_mask(1)
    while not seq.matcher._is_late or engine._pending:
        engine.step()
    engine.cancel(0)
    release.set()
    follow_up = Request(1, [*seq.tokens, 7, 8], 8)
    warm = run(engine, [follow_up])[1]
    engine.scheduler.drop_prompt_cache()
    assert tokens_of(warm) == tokens_of(run(engine, [follow_up])[1])


def test_a_sequence_rejoins_the_steps_after_a_run_of_cheap_masks(tiny, block_mask, monkeypatch):
    engine = grammar_engine(tiny())
    release = block_mask(3)
    engine.add(schema_request(tiny(), 0, LONG_STRING))
    while not engine.stats().counts["late_masks"]:
        engine.step()
    release.set()
    monkeypatch.setattr(structured_output, "MASK_WAIT_SECONDS", 60)
    (seq,) = engine.scheduler.queue.running
    assert seq.has_slow_masks
    while len(seq.tokens) < len(seq.request.prompt) + 60:
        engine.step()
    assert not seq.has_slow_masks


def test_choices_share_one_compilation_which_no_step_waits_for(tiny, monkeypatch):
    engine = grammar_engine(tiny())
    requests = [schema_request(tiny(), 0), schema_request(tiny(), 1)]
    release = threading.Event()
    compiled = []
    compile_grammar = TokenTables.matcher

    def blocking(tables, grammar):
        compiled.append(grammar)
        release.wait(60)
        return compile_grammar(tables, grammar)

    monkeypatch.setattr(TokenTables, "matcher", blocking)
    for request in [*requests, unconstrained_request(tiny(), 2)]:
        engine.add(request)
    outputs = []
    while not any(output.is_last for output in outputs):
        outputs += engine.step()
    assert {output.request_id for output in outputs} == {2}
    release.set()
    while engine.busy:
        outputs += engine.step()
    assert [output.finish for output in outputs if output.is_last] == ["length", "stop", "stop"]
    assert len(compiled) == 1


def test_masks_that_are_the_bottleneck_are_computed_between_steps(tiny, monkeypatch):
    engine = grammar_engine(tiny())
    request = schema_request(tiny(), 0, REPEATING)
    expected = run(engine, [request])[0]
    note_cost = GrammarMatcher._note_cost
    monkeypatch.setattr(GrammarMatcher, "_note_cost", lambda matcher, _: note_cost(matcher, 60.0))
    monkeypatch.setattr(structured_output, "MASK_WAIT_SECONDS", 60)
    engine.add(request)
    outputs = []
    while len(outputs) <= grammar_matchers._MAX_COSTLY_MASKS + 1:
        outputs += engine.step()
    (seq,) = engine.scheduler.queue.running
    assert seq.matcher.is_slow
    while engine.busy:
        outputs += engine.step()
    assert tokens_of(outputs) == tokens_of(expected)


def test_a_cancelled_grammar_stays_charged_until_its_work_ends(tiny, block_mask):
    engine = grammar_engine(tiny())
    release = block_mask(1)
    engine.add(schema_request(tiny(), 0))
    for _ in range(3):
        engine.step()
    (seq,) = engine.scheduler.queue.running
    masks = seq.matcher.masks
    engine.cancel(0)
    engine.step()
    assert engine.stats().reserved_bytes >= matcher_bytes(Grammar(""), 0)
    release.set()
    masks.result(60)
    engine.step()
    assert engine.stats().reserved_bytes == 0


def test_a_costly_token_is_consumed_off_the_thread_that_has_the_gil():
    properties = {f"p{number}": {"type": "null"} for number in range(1500)}
    builder = GrammarBuilder()
    tables = TokenTables(BYTE_VOCABULARY)
    matcher = tables.matcher(builder.grammar(builder.json({"properties": properties}, strict=True)))
    consumer = BackgroundConsumer(tables)
    began = time.thread_time()
    consumer.consume_token(matcher.deep_copy(), ord("{"))
    in_background = time.thread_time() - began
    began = time.thread_time()
    matcher.consume_token(ord("{"))
    assert in_background < (time.thread_time() - began) / 2


def test_a_token_too_long_for_llguidance_is_never_allowed():
    vocabulary = Vocabulary(b"a" * 1501, array("H", [1, 1500, 0]), (2,))
    assert TokenTables(vocabulary).matcher(Grammar("start: /a+/")).compute_bitmask()[0] == 0b001


def test_no_step_waits_for_the_masks_of_a_huge_schema(tiny):
    engine = grammar_engine(tiny())
    schema = {"properties": {f"p{n}": {"type": "null"} for n in range(1001)}}
    engine.add(schema_request(tiny(), 0, schema))
    engine.step()
    (seq,) = engine.scheduler.queue.running
    assert seq.matcher.is_slow
    engine.cancel(0)


def test_a_cheap_mask_after_a_costly_one_does_not_put_a_token_under_the_gil(tiny, monkeypatch):
    engine = grammar_engine(tiny())
    compute_mask = GrammarMatcher._compute_mask
    consume_in_background = BackgroundConsumer.consume_token
    consumed = []

    def first_is_costly(matcher, *arguments):
        if not consumed:
            matcher._longest_mask_seconds = 60.0
        return compute_mask(matcher, *arguments)

    def note(consumer, matcher, token):
        consumed.append(token)
        consume_in_background(consumer, matcher, token)

    monkeypatch.setattr(GrammarMatcher, "_compute_mask", first_is_costly)
    monkeypatch.setattr(BackgroundConsumer, "consume_token", note)
    tokens = tokens_of(
        run(engine, [replace(schema_request(tiny(), 0, LONG_STRING), max_tokens=6)])[0]
    )
    assert consumed[:5] == tokens[:5]
