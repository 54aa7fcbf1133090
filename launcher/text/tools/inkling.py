"""Inkling's format: a message of its own for each call, whose header also names the tool.

<|message_model|>f<|content_invoke_tool_json|>{"name":"f","args":{"a":1}}<|end_message|>
"""

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder, literal_rule
from launcher.text.parsing.reader import escape
from launcher.text.tools.envelope import EnvelopeFormat
from launcher.text.tools.format import json_arguments_rule
from launcher.text.tools.values import quoted


class Inkling(EnvelopeFormat):
    call_open = "<|content_invoke_tool_json|>{"
    call_close = "<|end_message|>"
    stop_markers = ("<|content_model_end_sampling|>",)
    place = "header"
    parallel = False

    @property
    def opening_rule(self) -> str:
        return rf"/[a-zA-Z0-9_.:-]{{0,128}}{escape(self.call_open)}/"

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        head = f'"name":{quoted(tool.name)},"args":'
        return f'{literal_rule(head)} {json_arguments_rule(builder, tool)} "}}"'
