"""A schema that crashes llguidance, or runs away in it, costs only its own request."""

import asyncio
import json

import pytest
from starlette.requests import ClientDisconnect

from launcher.memory.grammars import CHECKER_PROCESS_BYTES, Grammar
from launcher.settings.sizes import GIB, MIB
from launcher.text.conversation import Conversation, Message, Tool
from launcher.text.grammar.spec import answer_grammar, build_grammar
from launcher.text.parsing.reasoning_format import ReasoningFormat
from launcher.text.prompt import BadPrompt
from launcher.text.tools.hermes import Hermes
from launcher.tuning.monitor import Monitor
from server.requests import grammar_checker
from server.requests.grammar_checker import GrammarChecker
from tests.support.commands import serving
from tests.support.plans import MACHINE

HELLO = [{"role": "user", "content": "hi"}]
SMALL = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}


def chained(length):
    definitions = {
        f"d{n}": {"type": "object", "properties": {"n": {"$ref": f"#/$defs/d{n + 1}"}}}
        for n in range(length)
    }
    return {"$defs": definitions | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def multiplied():
    def choices(name):
        return {"anyOf": [{"properties": {f"{name}{n}": {"type": "null"}}} for n in range(10)]}

    words = {"properties": {"word": {"enum": [f"word{n}" for n in range(2000)]}}}
    return {"type": "object", "allOf": [words, *map(choices, "abc")]}


def optional(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(count)}}


@pytest.fixture(scope="module")
def checker():
    return GrammarChecker(32 * MIB)


def spec_for(output_schema=None, tools=()):
    choice = "required" if tools else "none"
    chat = Conversation([Message("user", "hi")], tools, choice, output_schema=output_schema)
    return answer_grammar(chat, ReasoningFormat(), Hermes() if tools else None, "text")


def build(checker, output_schema=None, tools=()):
    return build_grammar(spec_for(output_schema, tools), checker.check)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [(chained(1000), "nested too deeply"), (multiplied(), "32.0 MiB of memory .server.grammar")],
    ids=["chained", "multiplied"],
)
def test_a_harmful_schema_is_refused_and_the_next_is_checked(checker, schema, cause):
    with pytest.raises(BadPrompt, match=cause) as refusal:
        build(checker, schema)
    assert refusal.value.field == "output_schema"
    assert '"enum": [1, 2]' in build(checker, SMALL).text


def test_a_harmful_schema_of_a_tool_that_is_not_strict_is_passed_over(checker):
    grammar = build(checker, tools=[Tool("deep", "", chained(1000)), Tool("small", "", SMALL)])
    assert "$defs" not in grammar.text and '"enum": [1, 2]' in grammar.text
    with pytest.raises(BadPrompt, match=r"strict tool 'deep'.*nested too deeply"):
        build(checker, tools=[Tool("deep", "", chained(1000), strict=True), Tool("small")])


def test_the_memory_that_compiling_took_is_measured(checker):
    assert build(checker, optional(1000)).compiled_bytes > 8 * MIB
    assert build(checker, SMALL).compiled_bytes < 4 * MIB


@pytest.mark.linux
def test_the_idle_process_is_within_its_part_of_the_ledger(checker):
    build(checker, {"const": "idle"})
    assert 0 < checker.resident_bytes <= CHECKER_PROCESS_BYTES


def test_a_check_that_takes_too_long_is_ended(checker, monkeypatch):
    monkeypatch.setattr(grammar_checker, "_MAX_WAIT_SECONDS", 0)
    with pytest.raises(BadPrompt, match="takes more than 5 s"):
        build(checker, optional(1500))
    assert checker.resident_bytes == 0


def test_the_parsers_limits_are_met_before_the_answer_starts(checker):
    crowded = "start: " + " | ".join(f'"a" r{n}' for n in range(3000))
    crowded += "".join(f'\nr{n}: "b" r{n} | "c{n}"' for n in range(3000))
    with pytest.raises(BadPrompt, match="max is 2000"):
        checker.check(Grammar(crowded))


def test_a_grammar_is_compiled_once(checker, monkeypatch):
    schema = {"const": "once"}
    first = build(checker, schema)
    monkeypatch.setattr(checker, "_compile", lambda *_: pytest.fail("It was compiled again."))
    assert build(checker, schema) == first


def test_a_request_with_many_checks_lets_others_pass_and_ends_when_its_client_leaves():
    checker = GrammarChecker(32 * MIB)
    tools = [Tool(f"f{n}", "", chained(1000 + n)) for n in range(40)]
    has_left = False

    async def client_left():
        return has_left

    async def scenario():
        nonlocal has_left
        costly = asyncio.create_task(checker.build(spec_for(tools=tools), client_left))
        await asyncio.sleep(0)
        await checker.build(spec_for(SMALL), client_left)
        assert not costly.done()
        has_left = True
        with pytest.raises(ClientDisconnect):
            await costly

    asyncio.run(scenario())
    checker._builders.shutdown()
    assert len(checker._verdicts) < 10


def ask(server, schema, **options):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    body = {"messages": HELLO, "response_format": response_format, "reasoning_effort": "none"}
    return server.post("/v1/chat/completions", **body, **options)


def test_the_server_outlives_a_schema_that_crashes_llguidance(server):
    engine_pid = server.engine.pid
    refused = ask(server, chained(1000))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "response_format")
    answer = ask(server, SMALL | {"additionalProperties": False}).json()
    assert json.loads(answer["choices"][0]["message"]["content"])["a"] in (1, 2)
    assert server.engine.pid == engine_pid


def test_510_optional_properties_are_served(server):
    answer = ask(server, optional(510), max_tokens=20)
    assert answer.json()["choices"][0]["message"]["content"].lstrip().startswith("{")


@pytest.mark.e2e
@pytest.mark.linux
def test_a_small_budget_holds_against_a_runaway_schema_and_serves_an_ordinary_one(tiny):
    with (
        serving(tiny(), "--gpu-memory-utilization-gb", 0.3) as server,
        Monitor(MACHINE, server.process.pid) as monitor,
    ):
        assert ask(server, multiplied()).status_code == 400
        assert ask(server, SMALL, max_tokens=5).status_code == 200
        assert monitor.take().footprint_bytes <= 0.3 * GIB
