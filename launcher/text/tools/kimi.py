"""Kimi K2's format. A call's id is the only place that names the tool.

<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": 1}...
"""

import regex

from launcher.text.conversation import Call, Tool
from launcher.text.grammar.builder import GrammarBuilder
from launcher.text.parsing.reader import SPACE, Parse, Reader, escape
from launcher.text.tools.calls import Calls
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule, read_json_arguments

_ARGUMENTS = "<|tool_call_argument_begin|>"


class Kimi(ToolFormat):
    """A call is its id, `functions.NAME:NUMBER`, then a marker and the JSON arguments."""

    section_open = "<|tool_calls_section_begin|>"
    section_close = "<|tool_calls_section_end|>"
    call_open = "<|tool_call_begin|>"
    call_close = "<|tool_call_end|>"
    bare_open = call_open
    section_open_pattern = r"<\|tool_calls?_section_begin\|>"
    section_close_pattern = r"<\|tool_calls?_section_end\|>"
    separator = ""
    inner_markers = (_ARGUMENTS,)

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        head = yield from reader.expect(f"{SPACE}{NAME}{SPACE}{escape(_ARGUMENTS)}")
        calls.begin(_tool_name(head[1], calls))
        yield from read_json_arguments(reader, calls)

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        head = rf"/functions\.{escape(tool.name)}:[0-9]{{1,6}}{escape(_ARGUMENTS)}/"
        return f"{head} {json_arguments_rule(builder, tool)}"

    def history_id(self, call: Call, number: int) -> str:
        return f"functions.{call.name}:{number}"


def _tool_name(call_id: str, calls: Calls) -> str:
    """Return the tool that an id names. Models also write `functions_f_0`, or leave parts out."""
    if match := regex.fullmatch(r"(?:functions\.)?(.+):[0-9]+", call_id):
        return match[1]
    name = regex.sub(r"^functions[._]", "", call_id)
    return calls.names.resolve(name) or regex.sub(r"_[0-9]+$", "", name)
