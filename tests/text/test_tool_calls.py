import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.text.conversation import Call, Conversation, Message, Tool
from launcher.text.parsing.events import Arguments, CallBegun, CallEnded, gather
from launcher.text.parsing.output_parser import OutputParser
from launcher.text.tools.schema_types import type_of
from tests.support.chat import FAMILIES, feed, last_answer, make_processor, read
from tests.support.grammars import grammar_of

HELLO = Message("user", "hi")
TAGGED = ["qwen-xml", "glm", "minimax", "dsml"]
every_family = pytest.mark.parametrize("name", FAMILIES)


def tool(**properties):
    return Tool("f", "", {"type": "object", "properties": properties})


def ask(processor, *tools, **options):
    return processor.encode_chat(Conversation([HELLO], tools or [tool()], **options), 10**6)


def written(processor, *arguments, name="f"):
    """Return calls as the model's own template writes them."""
    calls = [Call(f"id{at}", name, json.dumps(values)) for at, values in enumerate(arguments)]
    results = [Message("tool", "ok", call_id=call.id) for call in calls]
    chat = Conversation([HELLO, Message("assistant", calls=calls), *results], [Tool(name)])
    return last_answer(processor, processor.encode_chat(chat, 10**6))


PIECES = [*"a7 \n\t\"'\\{}[],:<>`é🙂\x00", "\r\n", "null", "true", "None", "```", "\\u00e9"]
PIECES += ["</tool_call>", "<tool_call>", "</parameter>", "</arg_value>", "</invoke>", "</think>"]
PIECES += ["</｜DSML｜parameter>", "<｜tool▁call▁end｜>", "<|tool_call_end|>", "[TOOL_CALLS]"]
PIECES += ["<tool_call|>", '<|"|>x', "<escape>x", "<|message|>", "<|turn|>", "</function>x"]
strings = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
keys = st.sampled_from(["a", "max-depth", "file.path", "name", "arguments", "$é", "two words"])
numbers = st.integers(-(2**70), 2**70) | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    strings | numbers | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)


@every_family
@settings(max_examples=40)
@given(
    arguments=st.dictionaries(keys, values, max_size=4),
    tool_name=st.sampled_from(["f", "repo.list-files", "mcp__a__b", "functions.json"]),
    count=st.integers(1, 2),
    cuts=st.lists(st.integers(0, 300)),
)
def test_a_call_that_the_template_writes_reads_back(
    family, name, arguments, tool_name, count, cuts
):
    processor = family(name)
    count = count if FAMILIES[name].several else 1
    properties = {key: {"type": type_of(value)} for key, value in arguments.items()}
    prompt = ask(processor, Tool(tool_name, "", {"properties": properties}))
    text = written(processor, *[arguments] * count, name=tool_name)
    expected = [(tool_name, arguments)] * count
    by_token = read(processor, prompt, text)
    assert json.dumps(by_token) == json.dumps(("", "", expected, "tool_calls"))

    turn = OutputParser(processor.reasoning_format, prompt.parser_config, is_constrained=False)
    edges = [0, *sorted(cuts), None]
    events = [event for a, b in pairwise(edges) for event in turn.read(text[a:b], None)]
    calls = gather(events + turn.read("", "stop")).calls
    assert [(call.name, json.loads(call.arguments)) for call in calls] == expected


@every_family
def test_arguments_stream_as_they_are_written(family, name):
    processor = family(name)
    prompt = ask(processor, tool(text={"type": "string"}, edits={"type": "array"}))
    steps = feed(processor, prompt, written(processor, {"text": "x" * 300, "edits": ["y" * 300]}))
    pieces = [event.text for step in steps for event in step if isinstance(event, Arguments)]
    assert max(map(len, pieces)) < 20


@every_family
def test_a_call_that_is_cut_off_is_no_call(family, name):
    processor = family(name)
    prompt = ask(processor, tool(text={"type": "string"}))
    text = written(processor, {"n": 12, "text": "rm -r build/tmp"})
    for end in range(1, text.index("/tmp") + 5):
        events = [event for step in feed(processor, prompt, text[:end], "length") for event in step]
        assert (gather(events).calls, events[-1].reason) == ((), "length")
        if any(isinstance(event, CallBegun) for event in events):
            assert events[-2] == CallEnded(complete=False)
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(event.text for event in events if isinstance(event, Arguments)))


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"harmony"}))
def test_prose_about_a_call_is_text(family, name):
    processor = family(name)
    tool_format = processor.capabilities.tool_format
    call = written(processor, {"a": 1})
    opening = tool_format.section_open or tool_format.call_open
    for text in (
        f"I would write {opening} and then a name.\n",
        f"{opening} is how a call begins.",
        f"Like this:\n```\n{call}\n```",
        f"Like `{call}`.",
    ):
        assert read(processor, ask(processor), text) == (text, "", [], "stop")


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"harmony", "llama"}))
def test_text_around_calls(family, name):
    processor = family(name)
    prompt = ask(processor, tool(a={"type": "string"}))
    call = written(processor, {"a": "b"})
    calls = [("f", {"a": "b"})]
    assert read(processor, prompt, f"On `it`.\n\n{call}") == ("On `it`.", "", calls, "tool_calls")
    assert read(processor, prompt, f"{call}\nAnd\n{call}") == ("And", "", calls * 2, "tool_calls")
    assert read(processor, ask(processor, tool_choice="none"), call)[2:] == ([], "stop")
    single = ask(processor, parallel_calls=False)
    assert read(processor, single, written(processor, {"a": "b"}, {})) == (
        "",
        "",
        calls,
        "tool_calls",
    )


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("before", ["", "    return 1\n"])
def test_an_argument_may_hold_whole_calls(family, name, before):
    processor = family(name)
    fixture = written(processor, {"a": "b", "c": "d"}, {"a": "e"})
    ending = fixture[fixture.rindex("e" + processor.capabilities.tool_format.padding + "</") :]
    for text in (fixture, ending, f"{fixture}\nmore"):
        arguments = {"code": before + text, "then": before}
        prompt = ask(processor, tool(code={"type": "string"}, then={"type": "string"}))
        assert read(processor, prompt, written(processor, arguments, {}))[2] == [
            ("f", arguments),
            ("f", {}),
        ]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "7", 7),
        ({"type": ["boolean", "null"]}, "false", False),
        ({"type": ["boolean", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "[1]", "[1]"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"allOf": [{"$ref": "#/$defs/Loop"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "9007199254740993", 9007199254740993),
        ({"type": "integer"}, "many", "many"),
        ({"type": "object"}, "{'a': [True, None, 'it\\'s']}", {"a": [True, None, "it's"]}),
        ({"type": ["string", "array"]}, "[1] is a note", "[1] is a note"),
        ({}, "[1]", [1]),
        ({}, "007", "007"),
    ],
)
def test_the_schema_decides_an_unquoted_values_type(family, schema, text, value):
    processor = family("qwen-xml")
    definitions = {"Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    prompt = ask(processor, Tool("f", "", {"properties": {"a": schema}, "$defs": definitions}))
    ((_, arguments),) = read(processor, prompt, written(processor, {"a": text}))[2]
    assert repr(arguments) == repr({"a": value})


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
def test_a_call_in_the_reasoning_counts_only_if_the_turn_ends_with_it(family, name):
    processor = family(name)
    prompt = ask(processor)
    call = written(processor, {"a": 1})
    for ending in ("", "\n</think>\n"):
        delivered = ("", "So.", [("f", {"a": 1})], "tool_calls")
        assert read(processor, prompt, f"<think>So.{call}{ending}") == delivered
    assert read(processor, prompt, f"<think>{call} No.</think>Hi") == (
        "Hi",
        f"{call} No.",
        [],
        "stop",
    )


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"a": "x\\ny"}, "name": "f"}\n</tool_call>',
        '{"name": "f", "arguments": "{\\"a\\": \\"x\\\\ny\\"}"}</tool_call>',
        '{"name": "f", "arguments": {"a": "x\ny",}\n</tool_call>',
        '{"name": "f", "arguments": {"a": "x\\ny"}}',
    ],
)
def test_harmless_slips_in_json_are_read(family, body):
    processor = family("hermes")
    assert read(processor, ask(processor), f"<tool_call>{body}")[2] == [("f", {"a": "x\ny"})]


def test_a_malformed_call_comes_as_text(family):
    processor = family("hermes")
    for arguments in ('{"a": oops}', '{"a": ' + "[" * 5000, "7"):
        text = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
        assert read(processor, ask(processor), text) == (text, "", [], "stop")


def test_llama_answers_in_json_or_calls(family):
    processor = family("llama")
    for text in ('{"name": "f", "age": 3}', '{"name": "Ann", "parameters": {}}'):
        assert read(processor, ask(processor), text) == (text, "", [], "stop")
    call = '{"type": "function", "name": "f", "parameters": {}}'
    text = f"<|python_tag|>{call}; {call}"
    assert read(processor, ask(processor), text) == ("", "", [("f", {})] * 2, "tool_calls")


def test_harmony_channels(family):
    processor = family("harmony")
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    assert read(processor, ask(processor), f"{thought}final<|message|>Hi") == (
        "Hi",
        "Hm.",
        [],
        "stop",
    )
    text = f"{thought}commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary"
    text += ' to=functions.f <|constrain|>json<|message|>{"a":1}'
    assert read(processor, ask(processor), text) == (
        "Wait.",
        "Hm.",
        [("f", {"a": 1})],
        "tool_calls",
    )
    assert processor.tokenizer.convert_tokens_to_ids("<|call|>") in processor.stop_tokens


def test_mistrals_markers_and_its_own_id_come_back_in_the_history(family):
    processor = family("mistral")
    call = "[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{}"
    answer = gather(
        event
        for step in feed(processor, ask(processor), f"[THINK]Hm[/THINK]{call}")
        for event in step
    )
    assert answer.reasoning == "Hm"
    result = Message("tool", "ok", call_id=answer.calls[0].id)
    later = processor.encode_chat(Conversation([HELLO, answer, result], [tool()]), 999)
    assert last_answer(processor, later) == call


def test_another_format_goes_through_mlx_lms_parser_unless_it_must_be_constrained(tmp_path):
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}<longcat_tool_call>{{ c.function | tojson }}"
        "</longcat_tool_call>{% endfor %}{% endfor %}"
    )
    processor = make_processor(tmp_path, template, "<longcat_tool_call> </longcat_tool_call>")
    text = '<longcat_tool_call>{"name": "f", "arguments": {"a": "b"}}</longcat_tool_call>'
    assert read(processor, ask(processor), text * 2)[2] == [("f", {"a": "b"})] * 2
    forced = ask(processor, tool_choice="required")
    assert (
        "<tool_call>" in processor.decode(forced.tokens)
        and "<tool_call>" in grammar_of(forced).text
    )
