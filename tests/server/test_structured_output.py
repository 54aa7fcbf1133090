"""A model of random weights, held to schemas through each protocol's official client."""

import json

import jsonschema
import openai
import pytest

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"enum": [1, 7]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
HELLO = [{"role": "user", "content": "hi"}]


def chat(server, forced):
    function = {"name": "f", "parameters": SCHEMA}
    options = (
        {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
        if forced
        else {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        }
    )
    create = server.openai.chat.completions.create
    reply = create(
        model="", messages=HELLO, reasoning_effort="none", parallel_tool_calls=False, **options
    )
    message = reply.choices[0].message
    return json.loads(message.tool_calls[0].function.arguments if forced else message.content)


def responses(server, forced):
    tool = {"type": "function", "name": "f"}
    options = (
        {"tools": [tool | {"parameters": SCHEMA, "strict": True}], "tool_choice": tool}
        if forced
        else {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}
    )
    with server.openai.responses.stream(
        model="", input="hi", reasoning={"effort": "none"}, **options
    ) as stream:
        reply = stream.get_final_response()
    return json.loads(reply.output[-1].arguments if forced else reply.output_text)


def messages(server, forced):
    options = (
        {
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "tool_choice": {"type": "tool", "name": "f"},
        }
        if forced
        else {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    )
    create = server.anthropic.messages.create
    reply = create(
        model="", messages=HELLO, max_tokens=300, thinking={"type": "disabled"}, **options
    )
    return reply.content[-1].input if forced else json.loads(reply.content[-1].text)


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("protocol", [chat, responses, messages])
def test_an_answer_or_a_forced_call_fits_its_schema(server, protocol, forced):
    jsonschema.validate(protocol(server, forced), SCHEMA)


def test_a_keyword_that_cannot_be_enforced_is_named(server):
    named = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
        server.openai.chat.completions.create(
            model="", messages=HELLO, response_format={"type": "json_schema", "json_schema": named}
        )
    assert refusal.value.param == "response_format"
