"""The official clients, against a model that thinks, speaks and calls a tool."""

import json
import re
from itertools import groupby

import anthropic
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.commands import serving
from tests.support.models import write_parrot

PIECES = ["<think>", "Hmm.", "</think>", "Wait.", "<tool_call>", '{"name":"n__f",']
PIECES += ['"arguments":{"a":"x', "é→", 'y"}}', "</tool_call>"]
CUT = PIECES.index("é→") + 1
ARGUMENTS = {"a": "xé→y"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
HELLO = [{"role": "user", "content": "Hello"}]
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}
CHAT = {
    "model": "any",
    "messages": HELLO,
    "tools": [{"type": "function", "function": {"name": "n__f", "parameters": SCHEMA}}],
}
RESPONSE = {
    "model": "any",
    "input": HELLO,
    "tools": [{"type": "namespace", "name": "n", "description": "", "tools": [FUNCTION]}],
}
MESSAGE = {"model": "any", "messages": HELLO, "tools": [{"name": "n__f", "input_schema": SCHEMA}]}


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    with serving(write_parrot(tmp_path_factory.mktemp("parrot"), PIECES)) as server:
        yield server


def events(response, kind):
    frames = re.findall(r"event: (?!ping)(.*)\ndata: (.*)\n\n", response.text)
    adapter = TypeAdapter(kind)
    parsed = [adapter.validate_json(data) for _, data in frames]
    assert [event.type for event in parsed] == [name for name, _ in frames]
    return parsed


def test_a_chat_round_trip(parrot):
    client = parrot.openai.chat.completions
    whole = ChatCompletion.model_validate(parrot.post("/v1/chat/completions", **CHAT).json())
    chunks = [chunk.choices[0].delta.tool_calls for chunk in client.create(**CHAT, stream=True)]
    assert sum(bool(calls and calls[0].function.arguments) for calls in chunks) >= 3
    with client.stream(**CHAT) as stream:
        streamed = stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("n__f", ARGUMENTS)
        assert (choice.message.content, choice.message.reasoning_content) == ("Wait.", "Hmm.")
        assert choice.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "42"}
    later = client.create(**CHAT | {"messages": [*HELLO, whole.choices[0].message, result]})
    assert later.usage.prompt_tokens_details.cached_tokens >= whole.usage.prompt_tokens // 16 * 16


def test_a_responses_round_trip(parrot):
    client = parrot.openai.responses
    whole = Response.model_validate(parrot.post("/v1/responses", **RESPONSE).json())
    with client.stream(**RESPONSE) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (response.status, response.output_text) == ("completed", "Wait.")
        assert thought.content[0].text == "Hmm."
        assert (call.namespace, call.name, json.loads(call.arguments)) == ("n", "f", ARGUMENTS)
        assert response.usage.output_tokens == len(PIECES) + 1
        assert response.usage.output_tokens_details.reasoning_tokens > 0
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "42"}
    later = client.create(**RESPONSE | {"input": [*HELLO, *whole.output, result]})
    assert later.usage.input_tokens_details.cached_tokens >= whole.usage.input_tokens // 16 * 16


def test_the_events_of_a_response(parrot):
    sent = events(parrot.post("/v1/responses", **RESPONSE, stream=True), ResponseStreamEvent)
    assert [event.sequence_number for event in sent] == list(range(len(sent)))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    assert [
        name
        for name, _ in groupby(sent_event.type.removeprefix("response.") for sent_event in sent)
    ] == [
        *("created", "in_progress"),
        *part("reasoning_text"),
        *part("output_text"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    done = [event.item for event in sent if event.type == "response.output_item.done"]
    assert done == sent[-1].response.output
    pieces = [event.delta for event in sent if event.type.endswith("arguments.delta")]
    assert "".join(pieces) == done[-1].arguments


def test_a_messages_round_trip(parrot):
    client = parrot.anthropic.messages
    whole = Message.model_validate(parrot.post("/v1/messages", **MESSAGE).json())
    with client.stream(**MESSAGE, max_tokens=32_000) as stream:
        streamed = stream.get_final_message()
    prompt_tokens = client.count_tokens(**MESSAGE).input_tokens
    for message in (whole, streamed):
        thought, text, call = message.content
        assert (thought.thinking, thought.signature, text.text) == ("Hmm.", "unsigned", "Wait.")
        assert (call.name, call.input, message.stop_reason) == ("n__f", ARGUMENTS, "tool_use")
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == prompt_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "42"}
    turns = [{"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    later = client.create(**MESSAGE | {"messages": [*HELLO, *turns]}, max_tokens=99)
    assert later.usage.cache_read_input_tokens >= prompt_tokens // 16 * 16


def test_the_events_of_a_message(parrot):
    body = {**MESSAGE, "stream": True, "stop_sequences": ["it."]}
    sent = events(parrot.post("/v1/messages", **body), RawMessageStreamEvent)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    ending = ["message_delta", "message_stop"]
    names = [name for name, _ in groupby(event.type for event in sent)]
    assert names == ["message_start", *block, *block, *ending]
    assert (sent[-4].index, sent[-4].delta.text) == (1, "Wa")
    assert (sent[-2].delta.stop_reason, sent[-2].delta.stop_sequence) == ("stop_sequence", "it.")


def test_a_call_that_is_cut_off_is_not_delivered(parrot):
    (choice,) = parrot.openai.chat.completions.create(**CHAT, max_tokens=CUT).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    message = parrot.anthropic.messages.create(**MESSAGE, max_tokens=CUT)
    assert (message.stop_reason, message.content[-1].type) == ("max_tokens", "text")
    response = parrot.openai.responses.create(**RESPONSE, max_output_tokens=CUT)
    assert (response.status, response.output[-1].type) == ("incomplete", "message")
    *_, last = parrot.openai.responses.create(**RESPONSE, max_output_tokens=CUT, stream=True)
    assert (last.type, last.response.output[-1].status) == ("response.incomplete", "incomplete")


def test_an_overflow_has_the_words_that_clients_look_for(parrot):
    long = [{"role": "user", "content": "a" * 5000}]
    with pytest.raises(anthropic.BadRequestError) as caught:
        parrot.anthropic.messages.create(model="any", messages=long, max_tokens=1)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert caught.match(r"prompt is too long: 50\d\d tokens > 4096 maximum")
    with pytest.raises(
        openai.BadRequestError, match="maximum context length is 4096 tokens"
    ) as caught:
        parrot.openai.responses.create(model="any", input=long)
    assert caught.value.code == "context_length_exceeded"
    assert parrot.anthropic.messages.count_tokens(model="any", messages=long).input_tokens > 5000
