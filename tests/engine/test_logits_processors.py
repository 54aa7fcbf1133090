"""Thinking budgets and `min_tokens`: on scripted completions of each format, and on an engine."""

import json
from dataclasses import replace

import jsonschema
import pytest

from launcher import Generator
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.sample import structured_output
from launcher.engine.scheduling.logits_processors.chain import ProcessorChain
from launcher.text.conversation import Conversation, Message, NamedTool, Tool
from launcher.text.parsing.events import Reasoning
from launcher.text.parsing.reasoning_format import ReasoningFormat
from tests.engine.test_grammar_masks import grammar_engine, processor_for
from tests.support.chat import FAMILIES, encode, make_processor, read
from tests.support.grammars import grammar_of
from tests.support.plans import plan_for, run, tokens_of

HELLO = [Message("user", "Hi")]
PLAIN = FAMILIES["generic"].template
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 22]}},
    "required": ["a"],
    "additionalProperties": False,
}
THOUGHT = "abcdefghijklmnop"
# Special tokens, a text that the template must contain, and what opens reasoning and the answer.
FORMATS = {
    "think": ("", "", "\n<think>", ""),
    "mistral": ("[THINK] [/THINK]", "", "[THINK]", ""),
    "plain-text tags": ("", "<seed:think>", "<seed:think>", ""),
    "harmony": (
        "<|channel|> <|message|> <|start|>",
        "",
        "<|channel|>analysis<|message|>",
        "<|channel|>final<|message|>",
    ),
    "addressed": (
        "<|message|> <|start|> <|eom|>",
        "to=self<|message|>",
        " to=self<|message|>",
        " to=user<|message|>",
    ),
    "inkling": (
        "<|message_model|> <|content_thinking|> <|content_text|> <|end_message|>",
        "",
        "<|content_thinking|>",
        "<|content_text|>",
    ),
}


def processor_of(folder, name):
    special, sign, _, _ = FORMATS[name]
    return make_processor(folder, f"{{# {sign} #}}{PLAIN}", special)


def request_for(processor, chat, budget, number=0, max_tokens=400, **sampling):
    prompt = processor.encode_chat(chat, 4096)
    params = SamplingParams(thinking_budget=budget, seed=number, **sampling)
    return prompt, Request(
        number,
        prompt.tokens,
        max_tokens,
        params,
        processor.stop_tokens,
        grammar=grammar_of(prompt),
        reasoning_markers=prompt.reasoning_markers,
    )


def play(processor, budget, *scripts, chat=None):
    """Write each script until a mask interferes, take any forced tokens, and go on to the next."""
    prompt, request = request_for(processor, chat or Conversation(HELLO), budget)
    chain = ProcessorChain.for_request(request, processor.vocabulary)
    tokens = list(request.prompt)

    def allowed():
        position = len(tokens) - 1
        (mask,) = chain.restrict([None], tokens, position, tokens[-1:], processor.vocab_size)
        assert mask is None or chain.may_restrict(tokens, len(tokens))
        return int.from_bytes(mask, "little") if mask else -1

    for script in scripts:
        for token in encode(processor, script):
            if not allowed() >> token & 1:
                break
            tokens.append(token)
        while allowed() > 0 and allowed().bit_count() == 1:
            tokens.append(allowed().bit_length() - 1)
    completion = tokens[len(request.prompt) :]
    return (*read(processor, prompt, completion)[:2], processor.decode(completion))


@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_is_closed_at_the_budget_and_left_alone_below_it(tmp_path, name):
    processor = processor_of(tmp_path, name)
    _, _, opening, answering = FORMATS[name]
    answer = f"{THOUGHT} {opening.strip()}" if not answering else THOUGHT
    assert play(processor, 5, opening + THOUGHT, answering + answer)[:2] == (answer, "abcde")
    assert play(processor, 5, opening + "abcd€€", answering + "Yes")[:2] == ("Yes", "abcd€")
    assert play(processor, 0, answering + THOUGHT)[:2] == (THOUGHT, "")
    markers = processor.reasoning_format
    whole = f"{opening}abc{markers.think_close}{markers.next_header}{answering}{THOUGHT}"
    for budget in (3, 4, 99):  # 4 runs out inside a marker of several tokens
        assert play(processor, budget, whole)[2] == whole


@pytest.mark.parametrize(
    "markers",
    [("<|channel>thought", "<channel|>"), ("<|open|>think<|sep|>", "<|close|>think<|sep|>")],
)
def test_the_formats_that_mlx_lm_names_are_closed_too(tmp_path, markers):
    processor = processor_of(tmp_path, "think")
    processor.reasoning_format = ReasoningFormat(*markers)
    assert play(processor, 5, markers[0] + THOUGHT, "Yes")[:2] == ("Yes", "abcde")


def test_reasoning_that_the_prompt_has_opened_counts_too(tmp_path):
    processor = processor_of(tmp_path, "think")
    chat = Conversation(HELLO, variables={"lead": "<think>\n"})
    assert play(processor, 2, THOUGHT, "Yes", chat=chat)[:2] == ("Yes", "ab")
    assert play(processor, 0, "", "Yes", chat=chat)[:2] == ("Yes", "")


def test_after_the_budget_a_header_cannot_begin_more_reasoning(tmp_path):
    processor = processor_of(tmp_path, "inkling")
    opening = "<|content_thinking|>"
    scripts = (opening + THOUGHT, opening + THOUGHT, "<|content_text|>Yes")
    assert play(processor, 2, *scripts)[2].count(opening) == 1


def test_a_model_that_finds_another_way_to_reason_is_led_to_its_answer(tmp_path):
    processor = processor_of(tmp_path, "harmony")
    prompt, _ = request_for(processor, Conversation(HELLO), 1)
    markers = replace(prompt.reasoning_markers, header_token=None)
    processor.encode_chat = lambda *_: replace(prompt, reasoning_markers=markers)
    reasoning = "<|channel|>analysis<|message|>" + THOUGHT
    assert play(processor, 1, reasoning, reasoning, "Yes")[:2] == ("Yes", "a")


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_budget_and_penalties_hold_with_overlap_speculation_and_preemption(
    tiny, monkeypatch, family
):
    monkeypatch.setattr(structured_output, "MASK_WAIT_SECONDS", 60)
    processor = processor_for(tiny(family))
    thinking = Conversation(HELLO, variables={"lead": "<think>"})
    tool = Tool("tool", parameters=SCHEMA, strict=True)
    # Two likely letters give the lookup something to propose.
    bias = dict.fromkeys(encode(processor, "ab"), 15.0)
    options = {"temperature": 1, "logit_bias": bias, "frequency_penalty": 0.2}
    cases = [
        request_for(processor, thinking, 21, 0, 30, **options),
        request_for(processor, replace(thinking, output_schema=SCHEMA), 17, 1, **options),
        request_for(
            processor,
            replace(thinking, tools=[tool], tool_choice=NamedTool("tool")),
            9,
            2,
            **options,
        ),
    ]
    requests = [request for _, request in cases]
    engine = grammar_engine(tiny(family))
    engine.overlap = True
    completions = [tokens_of(outputs) for outputs in run(engine, requests).values()]
    (closing,) = encode(processor, "</think>")
    assert [tokens.index(closing) for tokens in completions] == [21, 17, 9]
    jsonschema.validate(json.loads(read(processor, cases[1][0], completions[1][:-1])[0]), SCHEMA)
    assert read(processor, cases[2][0], completions[2][:-1])[3] == "tool_calls"

    engine = grammar_engine(tiny(family), {"model.lookup_tokens": 4})
    for request in requests:
        engine.add(request)
    outputs = [output for _ in range(8) for output in engine.step()]
    engine.scheduler.can_continue_decode = engine.overlap = False
    outputs += engine.step()
    engine.scheduler.queue.preempt(engine.scheduler.queue.running[0])
    engine.scheduler.can_continue_decode = False
    while engine.busy:
        outputs += engine.step()
    for number, expected in enumerate(completions):
        assert tokens_of([out for out in outputs if out.request_id == number]) == expected
    counts = engine.stats().counts
    assert counts["pauses"] == 1 and 0 < counts["accepted_tokens"] < counts["draft_tokens"]


def test_min_tokens_holds_back_the_stop_token_unless_a_grammar_allows_nothing_else(tiny):
    processor = processor_for(tiny())
    options = {"logit_bias": dict.fromkeys(processor.stop_tokens, 100.0), "min_tokens": 7}
    chat = Conversation(HELLO, thinking=False)
    _, free = request_for(processor, chat, None, **options)
    options["min_tokens"] = 50
    _, held = request_for(processor, replace(chat, output_schema={"const": 1}), None, 1, **options)
    outputs = run(grammar_engine(tiny()), [free, held])
    assert (len(outputs[0]), outputs[0][-1].finish) == (8, "stop")
    assert processor.decode(tokens_of(outputs[1])[:-1]).strip() == "1"


@pytest.mark.e2e
def test_the_python_api_takes_the_default_budget(tiny):
    defaults = {"defaults.thinking_budget": 0, "defaults.chat_template_kwargs": {"lead": "<think>"}}
    generator = Generator(plan_for(tiny(), {"memory.budget_gib": 8, **defaults}))
    events = list(generator.events("Hi", max_tokens=6))
    assert len(events) > 1 and not any(isinstance(event, Reasoning) for event in events)
