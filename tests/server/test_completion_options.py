"""Thinking budgets, `min_tokens`, `suffix` and `timings`, as the protocols take and give them."""

import json
from functools import partial

import pytest
from transformers import PreTrainedTokenizerFast

from launcher.text.fill_in_middle import FillInMiddle
from server.api.common.errors import ApiError
from server.api.common.writer import Usage
from server.api.routes import GENERATING
from tests.support.bodies import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, answer, prepare
from tests.support.chat import FAMILIES, make_processor
from tests.support.tokenizer_styles import SPECIAL, build_tokenizer

TEMPLATE = FAMILIES["hermes"].template
QWEN = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|file_sep|>"


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return make_processor(tmp_path_factory.mktemp("processor"), TEMPLATE, QWEN)


@pytest.mark.parametrize(
    ("route", "fields", "budget"),
    [
        (CHAT, {}, 9),
        (CHAT, {"thinking_token_budget": 0}, 0),
        (CHAT, {"thinking_token_budget": -1}, None),
        (CHAT, {"thinking_budget_tokens": 5}, 5),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 5}}, 5),
        (RESPONSES, {"thinking_token_budget": 5}, 5),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 5}}, 5),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, 9),
    ],
)
def test_a_requests_budget_overrides_the_default(processor, monkeypatch, route, fields, budget):
    monkeypatch.setitem(processor.sampling_defaults, "thinking_budget", 9)
    prepared = prepare(processor, route, **fields)
    assert prepared.sampling.thinking_budget == budget
    assert prepared.prompts[0].reasoning_markers


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (CHAT, {"thinking_token_budget": -2}, "thinking_token_budget"),
        (COMPLETIONS, {"thinking_token_budget": 5}, "outside a chat"),
        (CHAT, {"min_new_tokens": 9, "max_tokens": 8}, "min_tokens is 9"),
        (COMPLETIONS, {"suffix": "a", "echo": True}, "`echo` cannot"),
        (COMPLETIONS, {"suffix": "a", "prompt": [1, 2]}, "must be text"),
        (COMPLETIONS, {"suffix": "a" * 5000}, "too long"),
    ],
)
def test_bad_options_are_refused(processor, route, fields, cause):
    with pytest.raises(ApiError, match=cause):
        prepare(processor, route, **fields)


def test_a_stop_string_does_not_count_before_min_tokens(processor):
    response = json.loads(answer(processor, COMPLETIONS, "a.b.c.d", stop=".", min_tokens=3))
    assert response["choices"][0]["text"] == "a.b"


@pytest.mark.parametrize(
    ("special", "expected"),
    [
        (QWEN, "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>"),
        ("<fim_prefix> <fim_suffix> <fim_middle>", "<fim_prefix>P<fim_suffix>S<fim_middle>"),
        (
            "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>",
            "<｜fim▁begin｜>P<｜fim▁hole｜>S<｜fim▁end｜>",
        ),
        ("[PREFIX] [MIDDLE] [SUFFIX]", "[SUFFIX]S[PREFIX]P"),
    ],
)
def test_a_suffix_gets_the_tokenizers_markers_and_the_texts_stay_text(tmp_path, special, expected):
    processor = make_processor(tmp_path, TEMPLATE, special, adds_bos=True)
    (prompt,) = prepare(processor, COMPLETIONS, prompt="P", suffix="S").prompts
    assert processor.decode(prompt.tokens) == "<s>" + expected
    quoting = f"{special} <|end|>"
    (quoted,) = prepare(processor, COMPLETIONS, prompt=quoting, suffix=quoting).prompts
    assert processor.decode(quoted.tokens).count(quoting) == 2
    assert [token for token in quoted.tokens if token > 255] == [
        token for token in prompt.tokens if token > 255
    ]


def test_sentencepiece_adds_no_space_before_the_suffix():
    core = build_tokenizer("prepend", [*SPECIAL, "[PREFIX]", "[SUFFIX]"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    pieces = tokenizer.convert_ids_to_tokens(FillInMiddle(tokenizer).tokens("a", "the", encode))
    assert "".join(pieces) == "[SUFFIX]the[PREFIX]▁a"


def test_the_middle_ends_at_a_file_separator(processor):
    (separator,) = processor.tokenizer.encode("<|file_sep|>")
    assert separator in prepare(processor, COMPLETIONS, prompt="", suffix="S").stop_tokens
    assert separator not in prepare(processor, COMPLETIONS, suffix="").stop_tokens


def test_a_model_without_markers_refuses_a_suffix(tmp_path):
    with pytest.raises(ApiError, match="cannot fill in the middle") as refusal:
        prepare(make_processor(tmp_path, TEMPLATE), COMPLETIONS, suffix="S")
    assert (refusal.value.status, refusal.value.param) == (400, "suffix")


def test_timings_come_from_the_usage_and_the_times_that_a_client_sees():
    assert Usage(100, 64, 11, 0, 0.09, 0.5, 10).timings == {
        "cache_n": 64,
        "prompt_n": 36,
        "prompt_ms": 90,
        "prompt_per_token_ms": 2.5,
        "prompt_per_second": 400,
        "predicted_n": 11,
        "predicted_ms": 500,
        "predicted_per_token_ms": 50,
        "predicted_per_second": 20,
    }


@pytest.mark.parametrize("route", GENERATING)
@pytest.mark.parametrize("include_usage", [False, True])
def test_a_response_has_timings_and_a_stream_has_them_once_at_its_end(
    processor, route, include_usage
):
    timings = json.loads(answer(processor, route, "abc"))["timings"]
    assert timings["predicted_n"] == 4 and timings["predicted_per_second"] > 0
    options = {"stream": True, "stream_options": {"include_usage": include_usage}}
    lines = answer(processor, route, "abc", **options).splitlines()
    events = [line for line in lines if line.startswith("data: {") and "message_stop" not in line]
    assert ['"timings"' in event for event in events] == [False] * (len(events) - 1) + [True]
    assert '"predicted_n":4' in events[-1].replace(" ", "")


def test_a_server_closes_the_reasoning_on_each_protocol_and_times_the_answer(server):
    (letter,) = server.post("/tokenize", prompt="a").json()["tokens"]
    extra = {"chat_template_kwargs": {"lead": "<think>"}, "logit_bias": {letter: 100}}
    budget = {"extra_body": extra | {"thinking_token_budget": 4}, "model": "any"}
    chat = server.openai.chat.completions.create(messages=HELLO, max_tokens=7, **budget)
    assert (chat.choices[0].message.reasoning, chat.choices[0].message.content) == ("aaaa", "aa")
    assert chat.timings["predicted_n"] == 7 and chat.timings["prompt_ms"] > 0
    response = server.openai.responses.create(input="Hi", max_output_tokens=7, **budget)
    assert (response.output[0].content[0].text, response.output_text) == ("aaaa", "aa")
    thinking = {"type": "enabled", "budget_tokens": 4}
    message = server.anthropic.messages.create(
        model="any", messages=HELLO, max_tokens=7, thinking=thinking, extra_body=extra
    )
    assert (message.content[0].thinking, message.content[1].text) == ("aaaa", "aa")
