"""A field that changes an answer is honoured or refused, and an error names its real cause."""

import json

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from server.api.common.bodies import PackedIds
from server.api.common.errors import ApiError
from server.api.routes import GENERATING
from tests.support.bodies import (
    CHAT,
    COMPLETIONS,
    HELLO,
    LIMITS,
    MESSAGES,
    RESPONSES,
    answer,
    parse_body,
    prepare,
)
from tests.support.chat import FAMILIES, make_processor
from tests.support.sdk_samples import fields

# These concern billing, storage, routing or speed, or tools that we never run.
CHANGE_NO_ANSWER = {
    *("user", "metadata", "safety_identifier", "user_profile_id", "workspace_id", "diagnostics"),
    *("access_programs", "betas", "billing_policy", "fallback_credit_token", "fallbacks"),
    *("inference_geo", "service_tier", "speed", "server_timeout_minutes", "storage_routing"),
    *("store", "background_options", "stream_options", "prediction", "cache_control"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("max_tool_calls", "image"),
}
# A value that asks for something, and one that asks for nothing.
FOREIGN = {
    "skip_special_tokens": (False, True),
    "regex": ("a+", ""),
    "ebnf": ('root ::= "a"', ""),
    "structural_tag": ("{}", None),
    "stop_regex": (["a"], []),
    "no_stop_trim": (True, False),
    "lora_path": ("tuned", None),
    "top_n_sigma": (1.5, -1.0),
    "dynatemp_range": (0.5, 0.0),
    "adaptive_target": (0, -1.0),
    "samplers": (["top_k"], None),
    "n_probs": (3, 0),
    "t_max_predict_ms": (50, -1),
    "reasoning_format": ("none", "auto"),
    "return_tokens_as_token_ids": (True, False),
    "input_ids": ([1], None),
}


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return make_processor(tmp_path_factory.mktemp("processor"), FAMILIES["hermes"].template)


@pytest.mark.parametrize(
    ("route", "params"),
    [
        (CHAT, ChatParams),
        (COMPLETIONS, CompletionCreateParamsBase),
        (RESPONSES, ResponseCreateParamsBase),
        (MESSAGES, MessageCreateParamsBase),
    ],
)
def test_every_field_of_an_sdk_is_read_refused_or_harmless(route, params):
    kind = GENERATING[route]
    known = {*kind.model_fields, *kind.refused, "stop_sequences", *CHANGE_NO_ANSWER}
    assert fields(params).keys() - known == set()


@pytest.mark.parametrize("route", GENERATING)
def test_another_servers_field_is_refused_unless_it_asks_for_nothing(route):
    for name, (asking, harmless) in FOREIGN.items():
        with pytest.raises(ApiError, match=f"does not support `{name}`"):
            parse_body(route, **{name: asking})
        assert parse_body(route, **{name: harmless}) == parse_body(route)


@pytest.mark.parametrize("route", GENERATING)
def test_another_name_for_a_field_is_honoured(processor, route):
    for name in ("max_new_tokens", "n_predict", "max_completion_tokens", "max_output_tokens"):
        assert prepare(processor, route, **{name: 7}).max_tokens == 7
    assert prepare(processor, route, n_predict=-1).max_tokens is None
    sampling = prepare(processor, route, sampling_seed=5, repeat_penalty=1.5).sampling
    assert (sampling.seed, sampling.repetition_penalty) == (5, 1.5)
    assert prepare(processor, route, repetition_penalty=0.0).sampling.repetition_penalty == 1


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {"repeat_last_n": 64, "repeat_penalty": 1.1}, "repeat_last_n"),
        (CHAT, {"messages": [HELLO[0] | {"tools": [{}]}]}, "`tools` in a message"),
        (CHAT, {"add_special_tokens": True}, "add_special_tokens"),
        (MESSAGES, {"response_format": {"type": "json_object"}}, "output_config.format"),
        (MESSAGES, {"thread": {"type": "continue"}}, "stores nothing"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_"),
        (RESPONSES, {"reasoning_effort": "low"}, "reasoning.effort"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        (RESPONSES, {"input": [*HELLO, {"type": "compaction_trigger"}]}, "compaction"),
    ],
)
def test_a_field_that_we_lack_is_refused(processor, route, body, cause):
    with pytest.raises(ApiError, match=cause):
        prepare(processor, route, **body)


def test_a_schema_beside_the_formats_type_is_honoured():
    schema = {"type": "array"}
    body = parse_body(CHAT, response_format={"type": "json_object", "schema": schema})
    assert body.conversation().output_schema == schema


def test_old_reasoning_is_dropped_on_request():
    def kept(route, **body):
        messages = parse_body(route, **body).conversation().messages
        return "".join(message.reasoning for message in messages)

    def edit(keep):
        return {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}

    messages = []
    items = []
    for thought in "abc":
        block = {"type": "thinking", "thinking": thought}
        messages += [*HELLO, {"role": "assistant", "content": [block]}]
        items += [*HELLO, {"type": "reasoning", "content": thought}]
    two_turns = edit({"type": "thinking_turns", "value": 2})
    assert kept(MESSAGES, messages=messages, context_management=two_turns) == "bc"
    assert kept(MESSAGES, messages=[*messages, *HELLO], context_management=two_turns) == "bc"
    assert kept(MESSAGES, messages=messages, context_management=edit("all")) == "abc"
    assert kept(RESPONSES, input=items, reasoning={"context": "current_turn"}) == "c"
    assert kept(RESPONSES, input=[*items, *HELLO], reasoning={"context": "current_turn"}) == ""


def test_verbosity_is_an_instruction():
    for body in (
        parse_body(CHAT, verbosity="low"),
        parse_body(RESPONSES, text={"verbosity": "low"}),
    ):
        assert "concise" in body.conversation().messages[0].content


def test_reasoning_can_be_left_out_of_an_answer(processor):
    text = "<think>Hmm.</think>Yes."
    assert "Hmm." in answer(processor, CHAT, text)
    message = json.loads(answer(processor, CHAT, text, include_reasoning=False))["choices"][0][
        "message"
    ]
    assert message == {"role": "assistant", "content": "Yes."}


def test_a_request_for_no_tokens_only_reads_the_prompt(processor):
    message = json.loads(answer(processor, MESSAGES, "Yes.", max_tokens=0))
    assert (message["content"], message["stop_reason"]) == ([], "max_tokens")
    assert message["usage"]["output_tokens"] == 0
    assert "content_block" not in answer(processor, MESSAGES, "Yes.", max_tokens=0, stream=True)
    response = json.loads(
        answer(processor, RESPONSES, "Yes.", prompt_cache_options={"prewarm": True})
    )
    assert response["output"] == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_context_is_told_from_max_tokens(processor, stream):
    long = [{"role": "user", "content": "a" * (LIMITS.context - 40)}]
    for max_tokens, reason in ((5, "max_tokens"), (999, "model_context_window_exceeded")):
        body = {"messages": long, "max_tokens": max_tokens, "stream": stream}
        assert f'"stop_reason": "{reason}"' in answer(processor, MESSAGES, "b" * 99, **body)


def test_truncation_drops_the_oldest_turns_and_whole_calls(processor):
    def prompt(items, truncation="auto"):
        body = {"instructions": "Rules.", "input": items, "truncation": truncation}
        return processor.decode(prepare(processor, RESPONSES, **body).prompts[0].tokens)

    turns = [{"role": "user", "content": f"turn {n} " + "a" * 500} for n in range(20)]
    assert prompt(turns[:3]) == prompt(turns[:3], "disabled")
    assert prompt(turns) == prompt(turns[14:], "disabled")
    loop = []
    for n in range(20):
        loop.append({"type": "function_call", "call_id": f"c{n}", "name": "f"})
        loop.append({"type": "function_call_output", "call_id": f"c{n}", "output": f"{n} " * 400})
    assert prompt([*turns, *loop]) == prompt([turns[-1], *loop[-4:]], "disabled")
    for items, truncation in (
        (turns, "disabled"),
        ([{"role": "user", "content": "a" * 5000}], "auto"),
    ):
        with pytest.raises(ApiError, match="too long"):
            prompt(items, truncation)


def test_only_the_prompts_ids_are_packed():
    ids = list(range(100_000, 100_020))
    body = parse_body(COMPLETIONS, prompt=[ids, ids], stop_token_ids=ids, x={"prompt": ids})
    assert (body.stop_token_ids, type(body.prompt[1])) == (ids, PackedIds)
    assert parse_body(COMPLETIONS, model="prompt", stop_token_ids=ids).stop_token_ids == ids


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (CHAT, {"stop": ["a"] * 33}, "stop: List should have at most 32 items"),
        (MESSAGES, {"stop_sequences": ["a"] * 33}, "stop_sequences: List should have at most 32"),
        (CHAT, {"stop": "a" * 257}, "stop: String should have at most 256 characters"),
        (CHAT, {"stop": ["a", 1]}, "stop.1: Input should be a string."),
        (CHAT, {"stop": 1}, "stop: Input should be a string or a list."),
        (CHAT, {"tool_choice": "any"}, "tool_choice: Input should be 'auto', 'none' or 'required'"),
        (CHAT, {"tool_choice": {"type": "function"}}, "tool_choice: The type function needs"),
        (CHAT, {"logit_bias": {"-5": 101}}, "logit_bias.-5: Input should be less than or equal"),
        (CHAT, {"thinking": 1}, "thinking: Input should be an object or true or false."),
        (RESPONSES, {"input": []}, "input: List should have at least 1 item"),
        (RESPONSES, {"input": [{"role": "user", "content": [{}]}]}, "input.0.content.0: A part"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt.1: Input should be a string."),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt.1: Input should be an integer."),
        (COMPLETIONS, {"prompt": {}}, "prompt: Input should be a string or a list."),
        (COMPLETIONS, {"prompt": 1}, "prompt: Input should be a string or a list."),
        (COMPLETIONS, {"stop_token_ids": [100_000] * 33}, "stop_token_ids: List should have at"),
    ],
)
def test_an_error_names_the_real_cause(route, body, message):
    with pytest.raises(ApiError) as caught:
        parse_body(route, **body)
    assert str(caught.value).startswith(message)
