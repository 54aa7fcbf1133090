"""The grammar of a whole answer: free reasoning, then JSON, calls or free text."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from launcher.memory.grammars import MAX_COMPILE_SECONDS, Grammar
from launcher.text.conversation import ANY_OBJECT, Conversation, NamedTool, Schema, Tool, ToolChoice
from launcher.text.grammar.builder import ANY_TEXT, GrammarBuilder, exactly
from launcher.text.parsing.reader import SPACE, escape
from launcher.text.parsing.reasoning_format import ReasoningFormat
from launcher.text.prompt import BadPrompt, Section
from launcher.text.tools.format import ToolFormat

_GAP = r"/\n{1,2}/?"

# Compiles a grammar and returns it with its measured size, or raises BadPrompt with a clause.
GrammarCheck = Callable[[Grammar], Grammar]


@dataclass(frozen=True)
class GrammarSpec:
    """All that an answer's grammar is built from. Schemas are JSON text, which is small to hold."""

    tools_json: str  # a list of [name, parameters, strict]
    output_schema_json: str
    tool_choice: ToolChoice
    parallel_calls: bool
    markup: ReasoningFormat
    tool_format: ToolFormat | None
    section: Section  # the model may reason first unless this is "text"


def holds_calls(chat: Conversation) -> bool:
    """Whether the client's own request needs a grammar around the calls."""
    asked = chat.tool_choice != "auto" or any(tool.strict for tool in chat.tools)
    return chat.tool_choice != "none" and (asked or chat.output_schema is not None)


def answer_grammar(
    chat: Conversation, markup: ReasoningFormat, tool_format: ToolFormat | None, section: Section
) -> GrammarSpec:
    """Describe the grammar of a chat's answer. `build_grammar` does the costly part later."""
    tools = [[tool.name, tool.parameters, tool.strict] for tool in chat.tools if tool_format]
    return GrammarSpec(
        json.dumps(tools),
        json.dumps(chat.output_schema),
        chat.tool_choice,
        chat.parallel_calls,
        markup,
        tool_format,
        section,
    )


def build_grammar(spec: GrammarSpec, check: GrammarCheck) -> Grammar:
    """Return a grammar that has passed `check`, or raise BadPrompt for the schema at fault.

    A tool that is not strict is never at fault: it takes any object if its schema fails.
    """
    output_schema = json.loads(spec.output_schema_json)
    tools = [
        Tool(name, parameters=parameters, strict=strict)
        for name, parameters, strict in json.loads(spec.tools_json)
    ]
    try:
        return check(_write_grammar(spec, output_schema, tools))
    except BadPrompt as error:
        fault = str(error)
    if not tools:
        raise _refusal("The output schema", fault, "output_schema")
    if output_schema is not None and (own_fault := _fault(output_schema, True, check)):
        raise _refusal("The output schema", own_fault, "output_schema")

    # Each failure may take the whole time limit, so the search for them has one too.
    deadline = time.monotonic() + 2 * MAX_COMPILE_SECONDS
    enforceable = [
        _enforceable(tool, check) if time.monotonic() < deadline else _loosened(tool)
        for tool in tools
    ]
    tried = tools
    for fallback in (enforceable, list(map(_loosened, tools))):
        if fallback != tried:
            tried = fallback
            try:
                return check(_write_grammar(spec, output_schema, fallback))
            except BadPrompt as error:
                fault = str(error)
    raise _refusal("This set of schemas", fault, "tools")


def _write_grammar(
    spec: GrammarSpec, output_schema: Schema | None, tools: Sequence[Tool]
) -> Grammar:
    rules = GrammarBuilder()
    choices = []
    text_open = exactly(spec.markup.text_open)
    forced = spec.tool_choice not in ("auto", "none")
    is_free = output_schema is None and not forced
    if output_schema is not None and not forced:
        value = rules.json(output_schema, strict=True, indented=True)
        choices.append(f"{text_open or _GAP} {value}")
    if tool_format := spec.tool_format:
        named = isinstance(spec.tool_choice, NamedTool)
        tools = [tool for tool in tools if not named or NamedTool(tool.name) == spec.tool_choice]
        calls = tool_format.rule(rules, tools, several=spec.parallel_calls and not named)
        calls += f" {_GAP}"  # or a line break would commit the model to another call
        if is_free:
            before = SPACE if tool_format.place == "start" else ANY_TEXT
            opening = rules.first_match(before + tool_format.opening)
            choices += [f"/{ANY_TEXT}/", f"{opening} {calls}"]
        else:
            lead = "" if tool_format.place == "header" else text_open or _GAP
            choices.append(f"{lead} {tool_format.opening_rule} {calls}")
    reasoning = _reasoning(rules, spec.markup, spec.section)
    return rules.grammar(f"{reasoning} ({' | '.join(choices)})")


def _reasoning(rules: GrammarBuilder, markup: ReasoningFormat, section: Section) -> str:
    if not markup.think_open or section == "text":
        return ""
    rest = (
        f"{rules.first_match(ANY_TEXT + escape(markup.think_close))} {exactly(markup.next_header)}"
    )
    if section == "reasoning":
        return rest
    opening = rules.first_match(r"\n{0,2}" * (not markup.next_header) + escape(markup.think_open))
    if markup.next_header:
        return f"({opening} {rest})?"
    skipped = rules.first_match(escape(markup.think_close))  # MiniMax M3 may only close it
    return f"({opening} {rest} | {skipped})?"


def _enforceable(tool: Tool, check: GrammarCheck) -> Tool:
    fault = _fault(tool.parameters or ANY_OBJECT, tool.strict, check)
    if fault and tool.strict:
        raise _refusal(f"The schema of the strict tool {tool.name[:64]!r}", fault, "tools")
    return _loosened(tool) if fault else tool


def _loosened(tool: Tool) -> Tool:
    return tool if tool.strict else replace(tool, parameters=ANY_OBJECT)


def _fault(schema: Schema, strict: bool, check: GrammarCheck) -> str | None:
    rules = GrammarBuilder()
    try:
        check(rules.grammar(rules.json(schema, strict)))
    except BadPrompt as error:
        return str(error)
    return None


def _refusal(what: str, fault: str, field: str) -> BadPrompt:
    return BadPrompt(f"{what} cannot be enforced: {fault}. Simplify it.", field)
