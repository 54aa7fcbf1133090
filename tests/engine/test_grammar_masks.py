"""Structured output on a real engine: batching, preemption, speculation and memory limits."""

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
def processor_for(folder):
    return Processor(folder, plan_for(folder).fit.model_spec, False)


def grammar_engine(folder, overrides=None):
    engine = engine_for(folder, overrides)
    engine.use_vocabulary(processor_for(folder).vocabulary)
    return engine


def schema_request(folder, number, schema=SCHEMA, text="hi", **sampling):
    processor = processor_for(folder)
    chat = Conversation([Message("user", text)], output_schema=schema, thinking=False)
    prompt = processor.encode_chat(chat, 4096)
    sampling = SamplingParams(**{"temperature": 1.0, "seed": number, **sampling})
    return Request(
        number, prompt.tokens, 400, sampling, processor.stop_tokens, grammar=grammar_of(prompt)
    )


def assert_valid(folder, outputs):
    assert outputs[-1].finish == "stop"
    jsonschema.validate(json.loads(processor_for(folder).decode(tokens_of(outputs)[:-1])), SCHEMA)


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_constrained_and_free_sequences_give_the_same_tokens_in_a_batch_as_alone(tiny, family):
    folder = tiny(family)
    engine = grammar_engine(folder)
    constrained = [
        schema_request(folder, 0, temperature=0.0),
        schema_request(folder, 1, top_k=5, presence_penalty=1.0),
    ]
    constrained.append(schema_request(folder, 2, logprobs=3, logit_bias={0: 100.0}))
    free = replace(schema_request(folder, 3, None), max_tokens=60, stop_tokens=frozenset())
    engine.overlap = False
    alone = {request.id: run(engine, [request])[request.id] for request in [*constrained, free]}
    for request in constrained:
        assert_valid(folder, alone[request.id])
    engine.overlap = True
    for every in (0, 5):
        together = run(engine, [free, *constrained], every)
        assert all(tokens_of(together[number]) == tokens_of(alone[number]) for number in alone)


def test_the_next_step_is_submitted_before_a_constrained_token_is_recorded(tiny):
    engine = grammar_engine(tiny())
    engine.overlap = True
    engine.add(schema_request(tiny(), 0))
    recorded = 0
    while recorded < 9:
        recorded += len(engine.step())
    (seq,) = engine.scheduler.queue.running
    assert seq.num_computed_tokens == len(seq.request.prompt) + recorded


def test_a_preempted_sequence_resumes_in_its_grammar(tiny):
    engine = grammar_engine(tiny())
    request = schema_request(tiny(), 0)
    engine.overlap = False
    expected = run(engine, [request])[0]
    engine.add(request)
    outputs = []
    while engine.busy:
        new_outputs = engine.step()
        outputs += new_outputs
        if new_outputs and len(outputs) % 7 == 0 and not outputs[-1].finish:
            engine.scheduler.queue.preempt(engine.scheduler.queue.running[0])
            engine.scheduler.can_continue_decode = False
    assert engine.stats().counts["pauses"] > 3
    assert tokens_of(outputs) == tokens_of(expected)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.long
def test_speculation_gives_the_same_tokens(tiny, seed):
    letters = dict.fromkeys(processor_for(tiny()).tokenizer.encode("ab"), 100.0)
    long_string = {"type": "string", "minLength": 60, "maxLength": 60}
    requests = [schema_request(tiny(), 0), schema_request(tiny(), 1, long_string, temperature=0.0)]
    requests.append(schema_request(tiny(), 2, long_string, logit_bias=letters))
    plain = grammar_engine(tiny())
    drafting = grammar_engine(tiny(), {"model.draft": str(tiny(seed=seed))})
    for request in requests:
        assert tokens_of(run(drafting, [request])[request.id]) == tokens_of(
            run(plain, [request])[request.id]
        )
    counts = drafting.stats().counts
    assert counts["draft_tokens"] > counts["accepted_tokens"] >= (seed == 0)


def test_a_grammar_that_outgrows_its_limits_fails_alone(tiny):
    engine = grammar_engine(tiny())
    crowded = "start: " + " | ".join(f'"a" r{number}' for number in range(3000))
    crowded += "".join(f'\nr{number}: "b" r{number} | "c{number}"' for number in range(3000))
    outputs = run(
        engine,
        [replace(schema_request(tiny(), 0), grammar=Grammar(crowded)), schema_request(tiny(), 1)],
    )
    assert outputs[0][-1].failure.code == "schema_too_complex"
    assert_valid(tiny(), outputs[1])


def test_admission_counts_each_grammar(tiny):
    engine = grammar_engine(tiny())
    engine.clock = lambda: 0.0  # so that no poll of memory replaces this ceiling
    engine.scheduler.set_ceiling(matcher_bytes(Grammar(""), 0) * 7 // 2)
    for schema, max_running in ((None, 6), (SCHEMA, 3)):
        for number in range(6):
            engine.add(replace(schema_request(tiny(), number, schema), max_tokens=4))
        running = []
        finished = 0
        while engine.busy:
            finished += sum(bool(output.finish) for output in engine.step())
            running.append(len(engine.scheduler.queue.running))
        assert (max(running), finished) == (max_running, 6)


def test_a_grammar_shortens_only_its_own_request_where_memory_is_short(tiny):
    engine = grammar_engine(tiny())
    request = replace(schema_request(tiny(), 0), max_tokens=None)
    capacity = engine.scheduler.capacity
    endless = replace(request, stop_tokens=frozenset())
    needed_bytes = capacity.costs.request_bytes(100, capacity.min_chunk) + capacity.grammar_bytes(
        request, 256
    )
    engine.scheduler.capacity = replace(capacity, available_bytes=needed_bytes)
    assert len(request.prompt) + len(run(engine, [endless])[0]) == 100
    long_request = schema_request(tiny(), 1, text="x" * 300)
    assert "beside this request's grammar" in run(engine, [long_request])[1][0].failure.message
    assert run(engine, [replace(long_request, grammar=None, max_tokens=1)])[1][0].finish


def test_ngram_drafts_give_the_same_tokens_in_a_batch(tiny):
    repeating = {"type": "array", "items": {"enum": ["abcdefg", 1]}, "minItems": 20, "maxItems": 20}
    requests = [schema_request(tiny(), number, repeating) for number in range(2)]
    requests.append(replace(schema_request(tiny(), 2, None, temperature=0.0), max_tokens=60))
    plain = grammar_engine(tiny())
    with_ngrams = grammar_engine(tiny(), {"model.lookup_tokens": 7})
    expected = run(plain, requests)
    outputs = run(with_ngrams, requests)
    assert all(tokens_of(outputs[number]) == tokens_of(expected[number]) for number in expected)
    assert with_ngrams.stats().counts["accepted_tokens"]
