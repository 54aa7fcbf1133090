"""One conversation, as each protocol's clients send it."""

import json

import pytest

from launcher.text.conversation import ANY_OBJECT, Call, Conversation, Message, NamedTool, Tool
from server.api.chat import ChatBody
from server.api.common.bodies import BodyLimits, parse
from server.api.common.errors import ApiError
from server.api.messages import MessagesBody
from server.api.responses import ResponseBody

SCHEMA = {"type": "object", "properties": {"a": {"type": ["integer", "null"], "default": None}}}
HELLO = [{"role": "user", "content": "Hi"}]
ARGUMENTS = '{"a": 9007199254740993, "b": "é"}'
CALL = Call("c1", "f", ARGUMENTS)
FUNCTION = {"name": "f", "description": "Does f.", "strict": True}
CACHED = {"cache_control": {"type": "ephemeral"}}


def translate(kind, **body):
    body = {"messages": HELLO, "input": HELLO} | body
    return parse(kind, json.dumps(body).encode(), BodyLimits(4096, 2**22)).conversation()


def whole(*answer, reminder=False):
    history = [Message("system", "Be brief."), Message("user", "Hi"), *answer]
    history += [Message("tool", "42", call_id="c1"), Message("user", "Go on.", reminder=reminder)]
    tools = [Tool("f", "Does f.", SCHEMA, strict=True)]
    return Conversation(history, tools, NamedTool("f"), False, SCHEMA, effort="low")


def test_chat():
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
    assert translate(
        ChatBody,
        messages=[
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            *HELLO,
            {"role": "assistant", "content": "Wait.", "reasoning": "Hmm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "42"},
            {"role": "user", "content": "Go on."},
        ],
        tools=[{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
        tool_choice={"type": "function", "function": {"name": "f"}},
        parallel_tool_calls=False,
        response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
        reasoning_effort="low",
    ) == whole(Message("assistant", "Wait.", "Hmm.", (CALL,)))


def test_responses():
    thought = [{"type": "reasoning_text", "text": "Hmm."}]
    assert translate(
        ResponseBody,
        instructions="Be brief.",
        input=[
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "content": thought, "encrypted_content": None},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "c1", "name": "f", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c1", "output": "42"},
            {"role": "user", "content": "Go on."},
        ],
        tools=[{"type": "function", **FUNCTION, "parameters": SCHEMA}, {"type": "web_search"}],
        tool_choice={"type": "function", "name": "f"},
        parallel_tool_calls=False,
        text={"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}},
        reasoning={"effort": "low", "summary": "auto"},
        store=False,
        include=["reasoning.encrypted_content"],
    ) == whole(
        Message("assistant", reasoning="Hmm."),
        Message("assistant", "Wait."),
        Message("assistant", calls=(CALL,)),
    )


def test_messages():
    answer = [
        {"type": "thinking", "thinking": "Hmm.", "signature": "x"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "c1", "name": "f", "input": json.loads(ARGUMENTS)},
    ]
    result = {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": [{"type": "text", "text": "42"}],
    }
    assert translate(
        MessagesBody,
        system=[{"type": "text", "text": "Be brief.", **CACHED}],
        messages=[
            *HELLO,
            {"role": "assistant", "content": answer},
            {"role": "user", "content": [result, {"type": "text", "text": "Go on.", **CACHED}]},
        ],
        tools=[FUNCTION | {"input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web"}],
        tool_choice={"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    ) == whole(Message("assistant", "Wait.", "Hmm.", (CALL,)), reminder=True)


BEGUN = [*HELLO, {"role": "assistant", "content": "Well"}]


@pytest.mark.parametrize(
    ("kind", "body", "field", "value"),
    [
        (ChatBody, {"enable_thinking": False}, "thinking", False),
        (ChatBody, {"thinking": False}, "thinking", False),
        (ChatBody, {"reasoning": True}, "thinking", True),
        (ChatBody, {"reasoning": {"exclude": False}, "reasoning_effort": "low"}, "effort", "low"),
        (ChatBody, {"thinking": {"type": "disabled"}}, "thinking", False),
        (ChatBody, {"reasoning": {"effort": "none"}}, "effort", "none"),
        (ChatBody, {"response_format": {"type": "json_object"}}, "output_schema", ANY_OBJECT),
        (ChatBody, {"response_format": {"type": "text"}}, "output_schema", None),
        (ChatBody, {"messages": BEGUN}, "continue_last", False),
        (ChatBody, {"messages": BEGUN, "continue_final_message": True}, "continue_last", True),
        (ResponseBody, {"text": {"format": {"type": "json_object"}}}, "output_schema", ANY_OBJECT),
        (ResponseBody, {"input": "Hi"}, "messages", [Message("user", "Hi")]),
        (MessagesBody, {"thinking": {"type": "adaptive"}}, "thinking", True),
        (MessagesBody, {"tool_choice": {"type": "any"}}, "tool_choice", "required"),
        (MessagesBody, {"messages": BEGUN}, "continue_last", True),
    ],
)
def test_a_switch(kind, body, field, value):
    assert getattr(translate(kind, **body), field) == value


@pytest.mark.parametrize(
    "body",
    [
        {"repetition_context_size": 20, "repetition_penalty": 1.0, "presence_penalty": 0.5},
        {"role_mapping": {"user": "USER: "}},  # mlx-lm reads it only for a model with no template
        {"adapters": "", "chat_template": "", "allowed_token_ids": []},
    ],
)
def test_a_foreign_field_that_changes_nothing_is_served(body):
    assert translate(ChatBody, **body) == translate(ChatBody)


def test_an_empty_list_is_no_parameters():
    tool = {"type": "function", "function": {"name": "f", "parameters": []}}
    assert translate(ChatBody, tools=[tool]).tools == [Tool("f", "", None)]


def test_an_escaped_character_counts_as_one():
    def parsed(text):
        body = json.dumps({"messages": [{"role": "user", "content": text + "😀"}]}).encode()
        return parse(ChatBody, body, BodyLimits(65_536, 2**22)).messages[0].content[:-1]

    fitting = "слово " * 50_000  # a token a word, and 1.5 MB as JSON
    assert parsed(fitting) == fitting
    with pytest.raises(ApiError, match="wide characters"):
        parsed("\\u0441" * 200_000)  # text about escapes


def turn(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        (ResponseBody, {"previous_response_id": "resp_1"}, "stores nothing"),
        (ResponseBody, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        (ResponseBody, {"input": turn({"type": "input_image"})}, "images"),
        (ResponseBody, {"n": 2}, "n: "),
        (ChatBody, {"presence_context_size": 20, "presence_penalty": 1}, "presence_context_size"),
        (MessagesBody, {"messages": turn({"type": "image"})}, "images"),
    ],
)
def test_nothing_is_dropped_silently(kind, body, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        translate(kind, **body)
    assert caught.value.status == 400
