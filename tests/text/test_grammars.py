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
def tables(codec):
    return TokenTables(codec.vocabulary)


def ask(codec, **options):
    return codec.encode_chat(Conversation([HELLO], **options), 10**5)


def allows(codec, prompt, text):
    matcher = tables(codec).matcher(grammar_of(prompt))
    assert not matcher.get_error()
    return matcher.consume_tokens(encode(codec, text)) and matcher.is_accepting()


def wander(codec, prompt, seed):
    """An answer of random allowed tokens. Where text is free, it soon writes what may end it."""
    random, matcher, tokens = Random(seed), tables(codec).matcher(grammar_of(prompt)), []
    own = codec.capabilities.tool_format
    endings = ['"', '<|"|>', "<escape>", codec.markup.think_close]
    endings += [f"{getattr(own, 'value_close', '')}\n<", "'", M3]
    while len(tokens) < 3000:
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        assert not matcher.get_error()
        if len(allowed) > 150 and random.random() < 0.3:
            ending = encode(codec, random.choice(endings))
            tokens += ending[: matcher.try_consume_tokens(ending)]
            continue
        if (token := random.choice(allowed)) in codec.stop_tokens:
            return tokens
        tokens.append(token)
        matcher.consume_token(token)
    raise AssertionError(f"It never ends: {codec.decode(tokens)}")


@every_family
def test_whatever_a_forced_call_may_be_is_valid(family, name):
    codec = family(name)
    prompt, called = ask(codec, tools=TOOLS, tool_choice="required"), set()
    for seed in range(16):
        tokens = wander(codec, prompt, seed)
        text, _, calls, finish = read(codec, prompt, tokens)
        assert (text, finish) == ("", "tool_calls"), codec.decode(tokens)
        for tool, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[tool])
            called.add(tool)
    assert len(called) > 1


@every_family
def test_a_grammar_allows_calls_as_the_template_writes_them(family, name):
    codec = family(name)

    def written(tool, *arguments):
        calls = [Call("", tool, json.dumps(each)) for each in arguments]
        history = [HELLO, Message("assistant", calls=calls), Message("tool", "ok")]
        text = last_answer(codec, codec.encode_chat(Conversation(history, TOOLS), 10**5))
        return "<|channel|>commentary" * (name == "harmony") + text.replace("] [", "][")

    good = {"path": ' a"</parameter></arg_value>.\n', "mode": "7", "max-depth": 2, "note": None}
    good = {**good, "path": good["path"].replace("><", "> or <"), "flags": [True]}
    named = ask(codec, tools=TOOLS, tool_choice=NamedTool("get"))
    for prompt in (named, ask(codec, tools=TOOLS), ask(codec, tools=TOOLS, tool_choice="required")):
        assert allows(codec, prompt, written("get", good))
        assert not allows(codec, prompt, written("get", {**good, "max-depth": 10}))
        assert not allows(codec, prompt, written("get", {"path": "x"}))
        assert not allows(codec, prompt, written("other", {}))
        assert allows(codec, prompt, written("g", {})) == (prompt is not named)
        assert allows(codec, prompt, written("get", good) + "\n")
        if FAMILIES[name].several and name != "generic":
            assert allows(codec, prompt, written("get", good, good)) == (prompt is not named)
    assert allows(codec, ask(codec, tools=TOOLS), "No tool is needed.")
    assert not allows(codec, named, "No tool is needed.")


@pytest.mark.parametrize("name", ["hermes", "harmony", "mistral", "llama"])
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_whatever_structured_output_may_be_is_valid(family, name, tools):
    codec = family(name)
    prompt = ask(codec, output_schema=PLAIN, tools=tools)
    answers = [read(codec, prompt, wander(codec, prompt, seed)) for seed in range(16)]
    for text, _, calls, _ in answers:
        for schema, value in [(SCHEMAS[n], a) for n, a in calls] or [(PLAIN, json.loads(text))]:
            jsonschema.validate(value, schema)
    assert {bool(calls) for _, _, calls, _ in answers} == {False, bool(tools)}


def test_reasoning_is_free_until_it_ends(family):
    codec = family("hermes")
    thought, value = "Say {oops <tool_call>\n{", '{"a": "<think></think><tool_call>{"}'
    for lead, opening in (("", "<think>"), ("<think>\n", "")):
        prompt = ask(codec, output_schema=ANY_OBJECT, tools=TOOLS, variables={"lead": lead})
        text = f"{opening}{thought}</think>\n\n{value}"
        assert allows(codec, prompt, text)
        assert read(codec, prompt, text) == (value, thought, [], "stop")
        assert not allows(codec, prompt, f"{opening}{thought}</think>Well")
        assert not allows(codec, prompt, f"{opening}{thought}")
    assert not allows(
        codec, ask(codec, output_schema=ANY_OBJECT, thinking=False), "<think></think>{}"
    )


def test_only_the_generic_format_is_always_held(family):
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
    codec = family("qwen-xml")
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    chats = {
        "output_schema": Conversation([HELLO], output_schema=schema),
        "tools": Conversation([HELLO], [Tool("f", "", parameters, strict=True)]),
    }
    for field, chat in chats.items():
        with pytest.raises(BadPrompt, match=cause) as refusal:
            grammar_of(codec.encode_chat(chat, 10**7))
        assert refusal.value.field == field
    loose = Conversation([HELLO], [Tool("f", "", parameters)], "required")
    assert grammar_of(codec.encode_chat(loose, 10**7))
