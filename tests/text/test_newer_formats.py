"""The formats of `newer_families`, and the grammars of slips and of large schemas."""

import json

import jsonschema
import pytest

from launcher.text.conversation import Call, Conversation, Message, NamedTool, Tool
from tests.support.chat import last_answer, read
from tests.support.grammars import grammar_of
from tests.support.newer_families import M3, NEWER_FAMILIES
from tests.support.turns import TOOL_FORMATS
from tests.text.test_grammars import HELLO, INTRICATE, allows, ask, wander

EDIT = {
    "type": "object",
    "properties": {"line": {"type": "integer", "minimum": 1}, "text": {"type": "string"}},
    "required": ["line", "text"],
    "additionalProperties": False,
}
NESTED = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}, "maxItems": 2},
        "tags": {"type": "array", "items": {"enum": ["7", "true"]}},
        "box": {"type": "object", "properties": {"item": {"type": "string"}}},
        "note": {"type": ["string", "null"]},
        "-n": {"type": "boolean"},
    },
    "required": ["path", "edits"],
    "additionalProperties": False,
    "$defs": {"Edit": EDIT},
}
SCHEMAS = {"edit": NESTED, "get.x": INTRICATE}
TOOLS = [Tool(name, "", schema, strict=True) for name, schema in SCHEMAS.items()]
ARGUMENTS = {
    "path": " <a>&amp;</path>\n'\"),",
    "edits": [{"line": 7, "text": "7"}, {"line": 8, "text": ""}],
    "tags": ["7", "true"],
    "box": {"item": "[1]"},
    "-n": True,
}
EMPTY = {"path": "", "edits": [], "box": {}}
every_family = pytest.mark.parametrize("name", NEWER_FAMILIES)


def written(processor, *all_arguments):
    """Return calls of `edit` as the model's template writes them."""
    calls = [Call(str(n), "edit", json.dumps(value)) for n, value in enumerate(all_arguments)]
    history = [HELLO, Message("assistant", calls=calls), Message("tool", "ok")]
    return last_answer(processor, processor.encode_chat(Conversation(history, TOOLS), 10**5))


@every_family
def test_the_templates_format_is_found(family, name):
    assert family(name).capabilities.tool_format is TOOL_FORMATS[name]


@every_family
@pytest.mark.parametrize("strict", [False, True])
def test_calls_that_the_template_writes_read_back(family, name, strict):
    processor = family(name)
    prompt = ask(processor, tools=[Tool("edit", "", NESTED, strict)])
    calls = [("edit", ARGUMENTS), ("edit", EMPTY)]
    assert read(processor, prompt, written(processor, ARGUMENTS, EMPTY)) == (
        "",
        "",
        calls,
        "tool_calls",
    )


@every_family
def test_a_grammar_allows_the_templates_calls_only_if_they_fit(family, name):
    processor = family(name)
    for choice in ("auto", "required", NamedTool("edit")):
        prompt = ask(processor, tools=TOOLS, tool_choice=choice)
        assert allows(processor, prompt, written(processor, ARGUMENTS))
        assert allows(processor, prompt, written(processor, EMPTY))
        for edits in ([{"line": 0, "text": ""}], [{"line": 1}], ARGUMENTS["edits"] * 2):
            assert not allows(processor, prompt, written(processor, {**EMPTY, "edits": edits}))


@every_family
def test_whatever_a_forced_call_may_be_is_valid(family, name):
    processor = family(name)
    prompt = ask(processor, tools=TOOLS, tool_choice="required", parallel_calls=False)
    for seed in range(10):
        tokens = wander(processor, prompt, seed)
        text, _, calls, finish = read(processor, prompt, tokens)
        assert (text, finish) == ("", "tool_calls"), processor.decode(tokens)
        for tool, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[tool])


def test_minimax_m3_may_reason_or_only_close_its_reasoning(family):
    processor = family("minimax-m3")
    call = written(processor, EMPTY)
    for lead, start, reasoning in (
        ("", "<mm:think>Hm.</mm:think>", "Hm."),
        ("<mm:think>", "Hm.</mm:think>", "Hm."),
        ("", "</mm:think>", ""),
    ):
        prompt = ask(processor, tools=TOOLS, tool_choice="required", variables={"lead": lead})
        assert allows(processor, prompt, start + call)
        assert read(processor, prompt, start + call) == (
            "",
            reasoning,
            [("edit", EMPTY)],
            "tool_calls",
        )
        prompt = ask(processor, variables={"lead": lead})
        assert read(processor, prompt, start + "Hi") == ("Hi", reasoning, [], "stop")


def test_minimax_m3_infers_types_that_the_schema_leaves_open(family):
    processor = family("minimax-m3")
    arguments = {"rows": [[1, 2.5], {"on": False}], "name": "007"}
    prompt = ask(processor, tools=[Tool("edit")])
    assert read(processor, prompt, written(processor, arguments))[2] == [("edit", arguments)]
    unclosed = written(processor, arguments).replace(f"{M3}</rows>", "")
    assert read(processor, prompt, unclosed) == (unclosed, "", [], "stop")


def test_pythons_literals_in_a_pythonic_call(family):
    processor = family("lfm")
    call = 'edit(a=\'it\\\'s\', b=(True, None), c="""say "hi"\n""", d=\'\',)'
    arguments = {"a": "it's", "b": [True, None], "c": 'say "hi"\n', "d": ""}
    text = f"<|tool_call_start|>[{call}]<|tool_call_end|>Done."
    expected = ("Done.", "", [("edit", arguments)], "tool_calls")
    assert read(processor, ask(processor, tools=[Tool("edit")]), text) == expected


def test_inklings_messages(family):
    processor = family("inkling")
    text = "<|content_thinking|>Hm.<|end_message|><|message_model|>"
    text += "<|content_text|>Wait.<|end_message|><|message_model|>" + written(processor, EMPTY)
    expected = ("Wait.", "Hm.", [("edit", EMPTY)], "tool_calls")
    assert read(processor, ask(processor, tools=TOOLS), text) == expected


@pytest.mark.parametrize("name", ["qwen-xml", "minimax", "minimax-m3", "dsml", "kimi", "deepseek"])
def test_a_strict_tool_is_constrained_when_its_opening_marker_is_left_out(family, name):
    processor = family(name)
    prompt = ask(processor, tools=TOOLS)
    section_open = processor.capabilities.tool_format.section_open
    good = "I will.\n" + written(processor, EMPTY).removeprefix(section_open)
    bad = "I will.\n" + written(processor, {"path": ""}).removeprefix(section_open)
    assert allows(processor, prompt, good)
    assert read(processor, prompt, good) == ("I will.", "", [("edit", EMPTY)], "tool_calls")
    assert not allows(processor, prompt, bad)


@pytest.mark.parametrize("name", ["qwen-xml", "gemma", "minimax-m3", "lfm"])
@pytest.mark.parametrize("count", [64, 510])
def test_a_strict_tool_with_many_optional_properties_is_served(family, name, count):
    processor = family(name)
    schema = {"properties": {f"p{n}": {"type": "boolean"} for n in range(count)}}
    tool = Tool("edit", "", schema, strict=True)
    prompt = ask(processor, tools=[tool], tool_choice=NamedTool("edit"), thinking=False)
    ((_, arguments),) = read(processor, prompt, wander(processor, prompt, 0))[2]
    jsonschema.validate(arguments, schema | {"additionalProperties": False})


def test_the_grammar_of_a_recursive_schema_is_bounded(family):
    processor = family("minimax-m3")
    node = {"type": "object", "properties": {k: {"$ref": "#/$defs/Node"} for k in "abcdefghij"}}
    tool = Tool("edit", "", {**node, "$defs": {"Node": node}}, strict=True)
    prompt = ask(processor, tools=[tool], tool_choice="required")
    assert len(grammar_of(prompt).text) < 100_000
    assert allows(processor, prompt, written(processor, {"j": {"j": {}}}))


@pytest.mark.parametrize("name", ["qwen-xml", "gemma", "minimax-m3", "lfm"])
def test_many_references_to_large_definitions_do_not_overflow_the_grammar(family, name):
    processor = family(name)
    properties = {f"p{n}": {"$ref": f"#/$defs/D{n}"} for n in range(40)}
    definitions = {f"D{n}": {"type": "integer", "description": "word " * 50} for n in range(40)}
    tool = Tool("edit", "", {"properties": properties, "$defs": definitions}, strict=True)
    assert len(grammar_of(ask(processor, tools=[tool], tool_choice="required")).text) < 30_000
