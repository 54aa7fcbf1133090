"""The grammar of a whole completion: free reasoning, then JSON, tool calls or free text."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from launcher.memory.grammars import MAX_COMPILE_SECONDS, Grammar
from launcher.text.conversation import ANY_OBJECT, Conversation, NamedTool, Schema, Tool, ToolChoice
from launcher.text.grammar.builder import ANY_TEXT, GrammarBuilder, literal_rule
from launcher.text.parsing.reader import SPACE, escape
from launcher.text.parsing.reasoning_format import ReasoningFormat
from launcher.text.prompt import BadPrompt, Section
from launcher.text.tools.format import ToolFormat

_GAP = r"/\n{1,2}/?"

# Compiles a grammar and returns it with its measured size, or raises BadPrompt with the reason.
GrammarCheck = Callable[[Grammar], Grammar]


@dataclass(frozen=True)
class GrammarSpec:
    """The inputs of a completion's grammar. Schemas are kept as JSON text, to save memory."""

    tools_json: str  # a list of [name, parameters, strict]
    output_schema_json: str
    tool_choice: ToolChoice
    parallel_calls: bool
    reasoning_format: ReasoningFormat
    tool_format: ToolFormat | None
    section: Section  # the model may reason first unless this is "text"


def constrains_calls(conversation: Conversation) -> bool:
    """Return whether the request itself needs its tool calls constrained by a grammar."""
    is_requested = conversation.tool_choice != "auto" or any(
        tool.strict for tool in conversation.tools
    )
    return conversation.tool_choice != "none" and (
        is_requested or conversation.output_schema is not None
    )


def answer_grammar(
    conversation: Conversation,
    reasoning_format: ReasoningFormat,
    tool_format: ToolFormat | None,
    section: Section,
) -> GrammarSpec:
    """Describe the grammar of a chat's completion. `build_grammar` does the costly part later."""
    tools = [
        [tool.name, tool.parameters, tool.strict] for tool in conversation.tools if tool_format
    ]
    return GrammarSpec(
        json.dumps(tools),
        json.dumps(conversation.output_schema),
        conversation.tool_choice,
        conversation.parallel_calls,
        reasoning_format,
        tool_format,
        section,
    )


def build_grammar(spec: GrammarSpec, check: GrammarCheck) -> Grammar:
    """Return a grammar that has passed `check`, or raise BadPrompt for the schema at fault.

    A tool that is not strict never causes an error. If its schema cannot be enforced, the grammar
    accepts any object as its arguments.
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
    if output_schema is not None and (schema_fault := _schema_fault(output_schema, True, check)):
        raise _refusal("The output schema", schema_fault, "output_schema")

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
    """Write the grammar: optional reasoning, then one of the outputs that the request allows."""
    builder = GrammarBuilder()
    choices = []
    text_open = literal_rule(spec.reasoning_format.text_open)
    forced = spec.tool_choice not in ("auto", "none")
    is_free = output_schema is None and not forced
    if output_schema is not None and not forced:
        value = builder.json(output_schema, strict=True, indented=True)
        choices.append(f"{text_open or _GAP} {value}")
    if tool_format := spec.tool_format:
        named = isinstance(spec.tool_choice, NamedTool)
        tools = [tool for tool in tools if not named or NamedTool(tool.name) == spec.tool_choice]
        calls = tool_format.rule(builder, tools, several=spec.parallel_calls and not named)
        calls += f" {_GAP}"  # or a line break would commit the model to another call
        if is_free:
            before = SPACE if tool_format.place == "start" else ANY_TEXT
            opening = builder.first_match(before + tool_format.opening)
            choices += [f"/{ANY_TEXT}/", f"{opening} {calls}"]
        else:
            lead = "" if tool_format.place == "header" else text_open or _GAP
            choices.append(f"{lead} {tool_format.opening_rule} {calls}")
    reasoning = _reasoning_rule(builder, spec.reasoning_format, spec.section)
    return builder.grammar(f"{reasoning} ({' | '.join(choices)})")


def _reasoning_rule(
    builder: GrammarBuilder, reasoning_format: ReasoningFormat, section: Section
) -> str:
    """Return the expression for the reasoning that may come before the constrained output."""
    if not reasoning_format.think_open or section == "text":
        return ""
    through_close = builder.first_match(ANY_TEXT + escape(reasoning_format.think_close))
    rest = f"{through_close} {literal_rule(reasoning_format.next_header)}"
    if section == "reasoning":
        return rest
    line_breaks = "" if reasoning_format.next_header else r"\n{0,2}"
    opening = builder.first_match(line_breaks + escape(reasoning_format.think_open))
    if reasoning_format.next_header:
        return f"({opening} {rest})?"
    # MiniMax M3 may skip its reasoning by writing only the closing marker.
    skipped = builder.first_match(escape(reasoning_format.think_close))
    return f"({opening} {rest} | {skipped})?"


def _enforceable(tool: Tool, check: GrammarCheck) -> Tool:
    """Return the tool, loosened if its schema cannot be enforced. A strict one raises instead."""
    fault = _schema_fault(tool.parameters or ANY_OBJECT, tool.strict, check)
    if fault and tool.strict:
        raise _refusal(f"The schema of the strict tool {tool.name[:64]!r}", fault, "tools")
    return _loosened(tool) if fault else tool


def _loosened(tool: Tool) -> Tool:
    """Return the tool with a schema that accepts any object, unless the tool is strict."""
    return tool if tool.strict else replace(tool, parameters=ANY_OBJECT)


def _schema_fault(schema: Schema, strict: bool, check: GrammarCheck) -> str | None:
    """Return why one schema cannot be enforced, or None if it can."""
    builder = GrammarBuilder()
    try:
        check(builder.grammar(builder.json(schema, strict)))
    except BadPrompt as error:
        return str(error)
    return None


def _refusal(what: str, fault: str, field: str) -> BadPrompt:
    return BadPrompt(f"{what} cannot be enforced: {fault}. Simplify it.", field)
