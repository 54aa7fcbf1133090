"""The grammar of a whole answer: free reasoning, then JSON, calls or free text."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.text.conversation import ANY_OBJECT, Conversation, NamedTool, Schema, Tool
from launcher.text.markup import Markup
from launcher.text.prompt import BadPrompt, Section
from launcher.text.reader import SPACE, escape
from launcher.text.rules import ANY_TEXT, Rules, exactly
from launcher.text.tools.format import ToolFormat

_GAP = r"/\n{1,2}/?"


def holds_calls(chat: Conversation) -> bool:
    """Whether the client's own request needs a grammar around the calls."""
    asked = chat.tool_choice != "auto" or any(tool.strict for tool in chat.tools)
    return chat.tool_choice != "none" and (asked or chat.output_schema is not None)


def answer_grammar(
    chat: Conversation, markup: Markup, tool_format: ToolFormat | None, section: Section
) -> str:
    """The model may reason first if `section` is not "text"."""
    try:
        return _grammar(chat, chat.tools, markup, tool_format, section)
    except BadPrompt:
        pass  # find the schema at fault
    if chat.output_schema is not None and (fault := _fault(chat.output_schema, strict=True)):
        raise _refusal("The output schema", fault, "output_schema")
    tools = [_enforceable(tool) for tool in chat.tools] if tool_format else []
    try:
        return _grammar(chat, tools, markup, tool_format, section)
    except BadPrompt as error:
        fault = str(error)
    tools = [tool if tool.strict else replace(tool, parameters=ANY_OBJECT) for tool in tools]
    try:
        return _grammar(chat, tools, markup, tool_format, section)
    except BadPrompt:
        raise _refusal(
            "This set of schemas", fault, "tools" if tools else "output_schema"
        ) from None


def _grammar(
    chat: Conversation,
    tools: Sequence[Tool],
    markup: Markup,
    tool_format: ToolFormat | None,
    section: Section,
) -> str:
    rules, choices = Rules(), []
    choice, text_open = chat.tool_choice, exactly(markup.text_open)
    forced = choice not in ("auto", "none")
    is_free = chat.output_schema is None and not forced
    if chat.output_schema is not None and not forced:
        value = rules.json(chat.output_schema, strict=True, indented=True)
        choices.append(f"{text_open or _GAP} {value}")
    if tool_format:
        named = isinstance(choice, NamedTool)
        tools = [tool for tool in tools if not named or NamedTool(tool.name) == choice]
        calls = tool_format.rule(rules, tools, several=chat.parallel_calls and not named)
        calls += f" {_GAP}"  # or a line break would commit the model to another call
        if is_free:
            before = SPACE if tool_format.place == "start" else ANY_TEXT
            opening = rules.first_match(before + tool_format.opening)
            choices += [f"/{ANY_TEXT}/", f"{opening} {calls}"]
        else:
            lead = "" if tool_format.place == "header" else text_open or _GAP
            choices.append(f"{lead} {tool_format.opening_rule} {calls}")
    return rules.grammar(f"{_reasoning(rules, markup, section)} ({' | '.join(choices)})")


def _reasoning(rules: Rules, markup: Markup, section: Section) -> str:
    if not markup.think_open or section == "text":
        return ""
    rest = (
        f"{rules.first_match(ANY_TEXT + escape(markup.think_close))} {exactly(markup.next_header)}"
    )
    if section == "reasoning":
        return rest
    opening = rules.first_match(r"\n{0,2}" * (not markup.next_header) + escape(markup.think_open))
    return f"({opening} {rest})?"


def _enforceable(tool: Tool) -> Tool:
    fault = _fault(tool.parameters or ANY_OBJECT, tool.strict)
    if fault and tool.strict:
        raise _refusal(f"The schema of the strict tool {tool.name[:64]!r}", fault, "tools")
    return replace(tool, parameters=ANY_OBJECT) if fault else tool


def _fault(schema: Schema, strict: bool) -> str | None:
    rules = Rules()
    try:
        rules.grammar(rules.json(schema, strict))
    except BadPrompt as error:
        return str(error)
    return None


def _refusal(what: str, fault: str, field: str) -> BadPrompt:
    return BadPrompt(f"{what} cannot be enforced: {fault}. Simplify it.", field)
