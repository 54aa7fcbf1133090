import json
from dataclasses import replace
from functools import cache

import jsonschema
import pytest

from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.sample import structured_output
from launcher.memory.grammars import Grammar, matcher_bytes
from launcher.text.conversation import Conversation, Message
from launcher.text.processor import Processor
from tests.support.grammars import grammar_of
from tests.support.plans import engine_for, plan_for, run, tokens_of

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 8, "maxLength": 12},
        "sizes": {"type": "array", "items": {"enum": [1, 22]}, "minItems": 2, "maxItems": 4},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def no_late_masks(monkeypatch):
    """A busy machine must not turn these sequences into slow ones."""
    monkeypatch.setattr(structured_output, "MASK_WAIT_SECONDS", 60)


@cache
def codec_for(folder):
    return Processor(folder, plan_for(folder).fit.model_spec, False)


def holding(folder, overrides=None):
    engine = engine_for(folder, overrides)
    engine.use_vocabulary(codec_for(folder).vocabulary)
    return engine


def ask(folder, number, schema=SCHEMA, text="hi", **sampling):
    codec = codec_for(folder)
    chat = Conversation([Message("user", text)], output_schema=schema, thinking=False)
    prompt = codec.encode_chat(chat, 4096)
    sampling = SamplingParams(**{"temperature": 1.0, "seed": number, **sampling})
    return Request(
        number, prompt.tokens, 400, sampling, codec.stop_tokens, grammar=grammar_of(prompt)
    )


def assert_valid(folder, outputs):
    assert outputs[-1].finish == "stop"
    jsonschema.validate(json.loads(codec_for(folder).decode(tokens_of(outputs)[:-1])), SCHEMA)


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_held_and_free_rows_share_a_batch_and_answer_as_they_do_alone(tiny, family):
    folder = tiny(family)
    engine = holding(folder)
    held = [ask(folder, 0, temperature=0.0), ask(folder, 1, top_k=5, presence_penalty=1.0)]
    held.append(ask(folder, 2, logprobs=3, logit_bias={0: 100.0}))
    free = replace(ask(folder, 3, None), max_tokens=60, stop_tokens=frozenset())
    engine.overlap = False
    alone = {each.id: run(engine, [each])[each.id] for each in [*held, free]}
    for each in held:
        assert_valid(folder, alone[each.id])
    engine.overlap = True
    for every in (0, 5):
        together = run(engine, [free, *held], every)
        assert all(tokens_of(together[n]) == tokens_of(alone[n]) for n in alone)


def test_the_next_step_is_submitted_before_a_held_rows_token_is_recorded(tiny):
    engine = holding(tiny())
    engine.overlap = True
    engine.add(ask(tiny(), 0))
    recorded = 0
    while recorded < 9:
        recorded += len(engine.step())
    (row,) = engine.scheduler.queue.running
    assert row.num_computed_tokens == len(row.request.prompt) + recorded


def test_a_paused_answer_goes_on_in_its_grammar(tiny):
    engine, request = holding(tiny()), ask(tiny(), 0)
    engine.overlap = False
    expected = run(engine, [request])[0]
    engine.add(request)
    outputs = []
    while engine.busy:
        outputs += (new := engine.step())
        if new and len(outputs) % 7 == 0 and not outputs[-1].finish:
            engine.scheduler.queue.preempt(engine.scheduler.queue.running[0])
            engine.scheduler.can_continue_decode = False
    assert engine.stats().counts["pauses"] > 3
    assert tokens_of(outputs) == tokens_of(expected)


@pytest.mark.parametrize("seed", [0, 1])
def test_speculation_gives_the_same_answer(tiny, seed):
    letters = dict.fromkeys(codec_for(tiny()).tokenizer.encode("ab"), 100.0)
    long_string = {"type": "string", "minLength": 60, "maxLength": 60}
    requests = [ask(tiny(), 0), ask(tiny(), 1, long_string, temperature=0.0)]
    requests.append(ask(tiny(), 2, long_string, logit_bias=letters))
    plain, drafting = holding(tiny()), holding(tiny(), {"model.draft": str(tiny(seed=seed))})
    for each in requests:
        assert tokens_of(run(drafting, [each])[each.id]) == tokens_of(run(plain, [each])[each.id])
    counts = drafting.stats().counts
    assert counts["draft_tokens"] > counts["accepted_tokens"] >= (seed == 0)


def test_a_grammar_that_outgrows_its_limits_fails_alone(tiny):
    engine = holding(tiny())
    crowded = "start: " + " | ".join(f'"a" r{n}' for n in range(3000))
    crowded += "".join(f'\nr{n}: "b" r{n} | "c{n}"' for n in range(3000))
    outputs = run(engine, [replace(ask(tiny(), 0), grammar=Grammar(crowded)), ask(tiny(), 1)])
    assert outputs[0][-1].failure.code == "schema_too_complex"
    assert_valid(tiny(), outputs[1])


def test_admission_counts_each_grammar(tiny):
    engine = holding(tiny())
    engine.clock = lambda: 0.0  # so that it keeps this ceiling
    engine.scheduler.set_ceiling(matcher_bytes(Grammar(""), 0) * 7 // 2)
    for schema, most in ((None, 6), (SCHEMA, 3)):
        for number in range(6):
            engine.add(replace(ask(tiny(), number, schema), max_tokens=4))
        running, finished = [], 0
        while engine.busy:
            finished += sum(bool(output.finish) for output in engine.step())
            running.append(len(engine.scheduler.queue.running))
        assert (max(running), finished) == (most, 6)


def test_a_grammar_shortens_only_its_own_request_where_memory_is_short(tiny):
    engine, request = holding(tiny()), replace(ask(tiny(), 0), max_tokens=None)
    room, endless = engine.scheduler.capacity, replace(request, stop_tokens=frozenset())
    needed = room.costs.request_bytes(100, room.min_chunk) + room.grammar_bytes(request, 256)
    engine.scheduler.capacity = replace(room, bytes=needed)
    assert len(request.prompt) + len(run(engine, [endless])[0]) == 100
    long = ask(tiny(), 1, text="x" * 300)
    assert "beside this request's grammar" in run(engine, [long])[1][0].failure.message
    assert run(engine, [replace(long, grammar=None, max_tokens=1)])[1][0].finish


def test_guesses_from_the_answer_so_far_give_the_same_answers_in_a_batch(tiny):
    repeating = {"type": "array", "items": {"enum": ["abcdefg", 1]}, "minItems": 20, "maxItems": 20}
    requests = [ask(tiny(), number, repeating) for number in range(2)]
    requests.append(replace(ask(tiny(), 2, None, temperature=0.0), max_tokens=60))
    plain, guessing = holding(tiny()), holding(tiny(), {"model.lookup_tokens": 7})
    expected, outputs = run(plain, requests), run(guessing, requests)
    assert all(tokens_of(outputs[n]) == tokens_of(expected[n]) for n in expected)
    assert guessing.stats().counts["accepted_tokens"]
