import json
from functools import cache
from random import Random

import jsonschema
import numpy as np
import pytest

from launcher.text.conversation import ANY_OBJECT, Call, Conversation, Message, NamedTool, Tool
from launcher.text.grammar.matcher import TokenTables
from launcher.text.prompt import BadPrompt
from tests.support.chat import FAMILIES, encode, last_answer, read
from tests.support.grammars import grammar_of
from tests.support.newer_families import M3

HELLO = Message("user", "hi")
PLAIN = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Where"},
        "mode": {"$ref": "#/$defs/Mode"},
        "max-depth": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["path", "mode"],
    "additionalProperties": False,
    "$defs": {"Mode": {"enum": ["7", "read.all"]}},
}
INTRICATE = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[0-9]{2}$"}},
    "required": ["code"],
}
TOOLS = [Tool("get", "", PLAIN, True), Tool("get.x", "", INTRICATE, True), Tool("g", strict=True)]
SCHEMAS = {"get": PLAIN, "get.x": INTRICATE, "g": {"maxProperties": 0}}
every_family = pytest.mark.parametrize("name", FAMILIES)


@cache
def tables(processor):
    return TokenTables(processor.vocabulary)


def ask(processor, **options):
    return processor.encode_chat(Conversation([HELLO], **options), 10**5)


def allows(processor, prompt, text):
    matcher = tables(processor).matcher(grammar_of(prompt))
    assert not matcher.get_error()
    return matcher.consume_tokens(encode(processor, text)) and matcher.is_accepting()


def wander(processor, prompt, seed):
    """Generate random tokens that the grammar allows, favouring those that end free text."""
    random = Random(seed)
    matcher = tables(processor).matcher(grammar_of(prompt))
    tokens = []
    tool_format = processor.capabilities.tool_format
    endings = ['"', '<|"|>', "<escape>", processor.reasoning_format.think_close]
    endings += [f"{getattr(tool_format, 'value_close', '')}\n<", "'", M3]
    while len(tokens) < 3000:
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        assert not matcher.get_error()
        if len(allowed) > 150 and random.random() < 0.3:
            ending = encode(processor, random.choice(endings))
            tokens += ending[: matcher.try_consume_tokens(ending)]
            continue
        if (token := random.choice(allowed)) in processor.stop_tokens:
            return tokens
        tokens.append(token)
        matcher.consume_token(token)
    raise AssertionError(f"It never ends: {processor.decode(tokens)}")


@every_family
def test_whatever_a_forced_call_may_be_is_valid(family, name):
    processor = family(name)
    prompt = ask(processor, tools=TOOLS, tool_choice="required")
    called = set()
    for seed in range(16):
        tokens = wander(processor, prompt, seed)
        text, _, calls, finish = read(processor, prompt, tokens)
        assert (text, finish) == ("", "tool_calls"), processor.decode(tokens)
        for tool, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[tool])
            called.add(tool)
    assert len(called) > 1


@every_family
def test_a_grammar_allows_calls_as_the_template_writes_them(family, name):
    processor = family(name)

    def written(tool, *arguments):
        calls = [Call("", tool, json.dumps(values)) for values in arguments]
        history = [HELLO, Message("assistant", calls=calls), Message("tool", "ok")]
        text = last_answer(processor, processor.encode_chat(Conversation(history, TOOLS), 10**5))
        return "<|channel|>commentary" * (name == "harmony") + text.replace("] [", "][")

    good = {"path": ' a"</parameter></arg_value>.\n', "mode": "7", "max-depth": 2, "note": None}
    good = {**good, "path": good["path"].replace("><", "> or <"), "flags": [True]}
    named = ask(processor, tools=TOOLS, tool_choice=NamedTool("get"))
    for prompt in (
        named,
        ask(processor, tools=TOOLS),
        ask(processor, tools=TOOLS, tool_choice="required"),
    ):
        assert allows(processor, prompt, written("get", good))
        assert not allows(processor, prompt, written("get", {**good, "max-depth": 10}))
        assert not allows(processor, prompt, written("get", {"path": "x"}))
        assert not allows(processor, prompt, written("other", {}))
        assert allows(processor, prompt, written("g", {})) == (prompt is not named)
        assert allows(processor, prompt, written("get", good) + "\n")
        if FAMILIES[name].several and name != "generic":
            assert allows(processor, prompt, written("get", good, good)) == (prompt is not named)
    assert allows(processor, ask(processor, tools=TOOLS), "No tool is needed.")
    assert not allows(processor, named, "No tool is needed.")


@pytest.mark.parametrize("name", ["hermes", "harmony", "mistral", "llama"])
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_whatever_structured_output_may_be_is_valid(family, name, tools):
    processor = family(name)
    prompt = ask(processor, output_schema=PLAIN, tools=tools)
    answers = [read(processor, prompt, wander(processor, prompt, seed)) for seed in range(16)]
    for text, _, calls, _ in answers:
        for schema, value in [(SCHEMAS[n], a) for n, a in calls] or [(PLAIN, json.loads(text))]:
            jsonschema.validate(value, schema)
    assert {bool(calls) for _, _, calls, _ in answers} == {False, bool(tools)}


def test_reasoning_is_free_until_it_ends(family):
    processor = family("hermes")
    thought = "Say {oops <tool_call>\n{"
    value = '{"a": "<think></think><tool_call>{"}'
    for lead, opening in (("", "<think>"), ("<think>\n", "")):
        prompt = ask(processor, output_schema=ANY_OBJECT, tools=TOOLS, variables={"lead": lead})
        text = f"{opening}{thought}</think>\n\n{value}"
        assert allows(processor, prompt, text)
        assert read(processor, prompt, text) == (value, thought, [], "stop")
        assert not allows(processor, prompt, f"{opening}{thought}</think>Well")
        assert not allows(processor, prompt, f"{opening}{thought}")
    assert not allows(
        processor, ask(processor, output_schema=ANY_OBJECT, thinking=False), "<think></think>{}"
    )


def test_only_the_generic_format_is_always_constrained(family):
    assert ask(family("hermes"), tools=[Tool("f")]).grammar_spec is None
    assert ask(family("generic"), tools=[Tool("f")]).grammar_spec
    assert ask(family("generic")).grammar_spec is None


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "null"}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"type": "string", "format": "json-pointer"}, "json-pointer"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"enum": ["x" * 300_000]}, "limit of 262144 bytes"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_unless_it_is_optional(family, schema, cause):
    processor = family("qwen-xml")
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    chats = {
        "output_schema": Conversation([HELLO], output_schema=schema),
        "tools": Conversation([HELLO], [Tool("f", "", parameters, strict=True)]),
    }
    for field, chat in chats.items():
        with pytest.raises(BadPrompt, match=cause) as refusal:
            grammar_of(processor.encode_chat(chat, 10**7))
        assert refusal.value.field == field
    loose = Conversation([HELLO], [Tool("f", "", parameters)], "required")
    assert grammar_of(processor.encode_chat(loose, 10**7))
