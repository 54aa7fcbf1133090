"""Kimi K2's format. A call's id is the only place that names the tool.

<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": 1}...
"""

from launcher.text.conversation import Call, Tool
from launcher.text.reader import SPACE, Parse, Reader, escape
from launcher.text.rules import Rules
from launcher.text.tools.calls import Calls
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule, read_json_arguments

_ARGUMENTS = "<|tool_call_argument_begin|>"


class Kimi(ToolFormat):
    section_open, section_close = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call_open, call_close = "<|tool_call_begin|>", "<|tool_call_end|>"
    separator = ""
    inner_markers = (_ARGUMENTS,)

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        head = rf"{SPACE}(?:functions\.)?{NAME}:[0-9]+{SPACE}{escape(_ARGUMENTS)}"
        calls.begin((yield from reader.expect(head))[1])
        yield from read_json_arguments(reader, calls)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        head = rf"/functions\.{escape(tool.name)}:[0-9]{{1,6}}{escape(_ARGUMENTS)}/"
        return f"{head} {json_arguments_rule(rules, tool)}"

    def history_id(self, call: Call, number: int) -> str:
        return f"functions.{call.name}:{number}"
