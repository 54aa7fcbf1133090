"""Which tools a model is offered, and how the calls of custom tools come back."""

import json
import random
import re

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from launcher.text.conversation import NamedTool
from server.api.common.custom_tools import RawInput
from server.api.common.errors import ApiError
from server.http.request_memory import QueueMemory, Reservation
from tests.support.bodies import CHAT, HELLO, MESSAGES, RESPONSES, answer, parse_body, prepare
from tests.support.chat import FAMILIES, make_processor

PATCH = '*** Begin Patch\n+say("né \\ 😀")\n*** End Patch\n'
GRAMMAR = {"syntax": "lark", "definition": 'start: "*** Begin Patch"'}
CUSTOM = {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}
CHAT_CUSTOM = {
    "type": "custom",
    "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}},
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
WEB = {"type": "web_search"}
ANTHROPIC_WEB = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    family = FAMILIES["hermes"]
    return make_processor(tmp_path_factory.mktemp("processor"), family.template, family.tokens)


def function(name):
    return {"type": "function", "name": name}


def chat_function(name):
    return {"type": "function", "function": {"name": name}}


def written(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def frames(stream):
    return [json.loads(data) for data in re.findall(r"data: (\{.*)\n", stream)]


def prompt(processor, route, **fields):
    return processor.decode(prepare(processor, route, **fields).prompts[0].tokens)


def test_a_custom_call_on_responses(processor):
    text = written("patch", input=PATCH)
    whole = Response.model_validate_json(answer(processor, RESPONSES, text, tools=[CUSTOM]))
    stream = answer(processor, RESPONSES, text, tools=[CUSTOM], stream=True)
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(frames(stream))
    deltas = [
        event.delta for event in events if event.type == "response.custom_tool_call_input.delta"
    ]
    assert (len(deltas) > 10, "".join(deltas)) == (True, PATCH)
    assert (events[-3].type, events[-3].input) == ("response.custom_tool_call_input.done", PATCH)
    for call in (*whole.output, events[-2].item, *events[-1].response.output):
        assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    later = prompt(processor, RESPONSES, tools=[CUSTOM], input=[*HELLO, call.model_dump(), result])
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in later
    assert json.dumps(GRAMMAR["definition"])[1:-1] in later


def test_a_custom_call_on_chat(processor):
    text = written("patch", input=PATCH) + written("f", a=1)
    body = {"tools": [CHAT_CUSTOM, chat_function("f")]}
    whole = ChatCompletion.model_validate_json(answer(processor, CHAT, text, **body))
    custom, plain = whole.choices[0].message.tool_calls
    assert (custom.type, custom.custom.input, plain.function.name) == ("custom", PATCH, "f")
    chunks = frames(answer(processor, CHAT, text, **body, stream=True))
    calls = [
        call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert (calls[0]["index"], calls[0]["custom"]) == (0, {"name": "patch", "input": PATCH})
    assert {call["index"] for call in calls[1:]} == {1}
    later = prompt(
        processor, CHAT, **body, messages=[*HELLO, whole.choices[0].message.model_dump()]
    )
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in later
    assert json.dumps(GRAMMAR["definition"])[1:-1] in later


def test_half_of_a_custom_call_is_never_delivered(processor):
    text = written("patch", input=PATCH)
    cut = {"max_tokens": 60, "stream": True}
    *_, done, _ = frames(answer(processor, RESPONSES, text, tools=[CUSTOM], **cut))
    assert (done["item"]["status"], done["item"]["input"]) == ("incomplete", "")
    assert "Begin" not in answer(processor, CHAT, text, tools=[CHAT_CUSTOM], **cut)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"input": PATCH}, PATCH),
        ({"input": "\ud83d x \ud83d"}, "\ud83d x \ud83d"),
        ({"input": PATCH, "why": "y"}, PATCH),
        ({"why": "y", "input": PATCH}, PATCH),
        ({"patch": PATCH * 3}, PATCH * 3),
        ({"input": 7}, "7"),
        ({"a": 1, "b": 2}, '{"a": 1, "b": 2}'),
    ],
)
def test_raw_text_is_the_same_however_the_arguments_are_cut(arguments, expected):
    text = json.dumps(arguments)
    for seed in range(30):
        cuts = sorted(random.Random(seed).choices(range(len(text)), k=seed * 3))
        raw_input = RawInput(Reservation(QueueMemory(2**20)))
        pieces = [raw_input.add(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(pieces) + raw_input.finish(complete=True) == expected


def test_a_custom_tool_can_be_forced():
    choice = {"type": "custom", "name": "patch"}
    bodies = [
        parse_body(RESPONSES, tools=[CUSTOM], tool_choice=choice),
        parse_body(CHAT, tools=[CHAT_CUSTOM], tool_choice=CHAT_CUSTOM),
    ]
    assert [body.conversation().tool_choice for body in bodies] == [NamedTool("patch")] * 2


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(mode):
    def bodies(name):
        choice = {"type": "allowed_tools", "mode": mode, "tools": [function(name), WEB]}
        yield parse_body(RESPONSES, tools=[function("f"), function("g"), WEB], tool_choice=choice)
        allowed = {"mode": mode, "tools": [chat_function(name)]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        yield parse_body(CHAT, tools=[chat_function("f"), chat_function("g")], tool_choice=choice)

    for body in bodies("g"):
        conversation = body.conversation()
        assert ([tool.name for tool in conversation.tools], conversation.tool_choice) == (
            ["g"],
            mode,
        )
    for body in bodies("h"):
        with pytest.raises(ApiError, match="names 'h', which is not in tools"):
            body.conversation()


@pytest.mark.parametrize(
    ("route", "tools", "choice"),
    [
        (RESPONSES, [WEB], "auto"),
        (RESPONSES, [WEB, function("f")], WEB),
        (RESPONSES, [WEB, function("f")], {"type": "allowed_tools", "tools": [WEB]}),
        (MESSAGES, [ANTHROPIC_WEB], {"type": "auto"}),
        (MESSAGES, [ANTHROPIC_WEB, {"name": "f"}], {"type": "tool", "name": "web_search"}),
    ],
)
def test_a_request_that_depends_on_a_hosted_tool_is_refused(route, tools, choice):
    with pytest.raises(ApiError, match="lacks the built-in tool 'web_search"):
        parse_body(route, tools=tools, tool_choice=choice).conversation()


def test_a_hosted_tool_that_may_not_be_called_is_harmless():
    assert not parse_body(RESPONSES, tools=[WEB], tool_choice="none").conversation().tools


def test_a_tool_that_a_result_loads_leaves_the_earlier_prompt_alone(processor):
    tools = [{"name": "find"}, {"name": "fetch", "description": "Gets it.", "defer_loading": True}]
    call = {"type": "tool_use", "id": "c", "name": "find", "input": {}}
    reference = {"type": "tool_reference", "tool_name": "fetch"}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [reference]}
    loop = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    first = prompt(processor, MESSAGES, tools=tools[:1])
    later = prompt(processor, MESSAGES, tools=tools, messages=loop)
    assert (later.startswith(first), "Gets it." in later) == (True, True)
    message = json.loads(answer(processor, MESSAGES, written("fetch"), tools=tools, messages=loop))
    assert message["content"][0]["name"] == "fetch"
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert "Gets it." in prompt(processor, MESSAGES, tools=[*tools, hosted_search])


def test_a_tool_search_on_the_client(processor):
    response = answer(processor, RESPONSES, written("tool_search", query="x"), tools=[SEARCH])
    (call,) = Response.model_validate_json(response).output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "x"})
    namespace = {"type": "namespace", "name": "n", "tools": [CUSTOM]}
    search_output = {"type": "tool_search_output", "call_id": call.call_id, "tools": [namespace]}
    body = {"tools": [SEARCH], "input": [*HELLO, call.model_dump(), search_output]}
    assert prompt(processor, RESPONSES, **body).startswith(
        prompt(processor, RESPONSES, tools=[SEARCH])
    )
    (call,) = json.loads(answer(processor, RESPONSES, written("n__patch", input="x"), **body))[
        "output"
    ]
    assert (call["namespace"], call["name"], call["input"]) == ("n", "patch", "x")


def test_a_history_changes_the_tools_and_the_effort():
    added = {"type": "additional_tools", "role": "developer", "tools": [function("f")]}
    changes = {"add": [{"definition": function("h")}], "remove": [function("g")]}
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": changes}
    definition = {"type": "tool_definition", "definition": {"name": "h"}}
    blocks = [
        {"type": "tool_addition", "tool": definition},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "g"}},
    ]
    system = {"role": "system", "content": blocks, "output_config": {"effort": "low"}}
    for body in (
        parse_body(RESPONSES, tools=[function("g")], input=[added, *HELLO, update]),
        parse_body(MESSAGES, tools=[{"name": "f"}, {"name": "g"}], messages=[*HELLO, system]),
    ):
        conversation = body.conversation()
        tools = [(tool.name, tool.deferred) for tool in conversation.tools]
        assert (tools, conversation.effort) == ([("f", False), ("h", True)], "low")


def test_a_small_body_cannot_repeat_its_tools_without_bound():
    def toggled(tools, times):
        namespace = {"type": "namespace", "name": "n"}
        changes = {"remove": [namespace], "add": [{"reference": namespace}]}
        updates = [{"type": "configuration_update", "tools": changes}] * times
        body = parse_body(RESPONSES, tools=[namespace | {"tools": tools}], input=[*HELLO, *updates])
        return "".join(message.content for message in body.conversation().messages)

    assert toggled([function("f") | {"description": "Gets it."}], 50).count("Gets it.") == 1
    with pytest.raises(ApiError, match="over 10000 times"):
        toggled([function(f"f{n}") for n in range(100)], 100)
    with pytest.raises(ApiError, match=r"tools\.0\.name: .* at most 256"):
        parse_body(RESPONSES, tools=[{"type": "namespace", "name": "n" * 257}])
