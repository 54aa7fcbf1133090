"""The format of Gemma 4 and FunctionGemma: JSON with bare keys, and a marker for a quote.

<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>
"""

from launcher.text.conversation import Tool
from launcher.text.reader import Parse, Reader, escape
from launcher.text.rules import Rules, exactly
from launcher.text.tools.calls import Calls
from launcher.text.tools.fields import Field, in_any_order, list_fields
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule
from launcher.text.tools.values import Values


class Gemma(ToolFormat):
    separator = ""

    def __init__(self, call_open: str, call_close: str, quote: str, result_open: str) -> None:
        self.call_open, self.call_close, self._quote = f"{call_open}call:", call_close, quote
        self.inner_markers, self.stop_markers = (quote,), (result_open,)

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        calls.begin((yield from reader.expect(NAME + r"\{"))[1])
        yield from Values(reader, calls.write, self._quote).members()

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        fields = list_fields(rules, tool)
        if fields is None:
            return f"{exactly(tool.name)} {json_arguments_rule(rules, tool)}"
        written = [rules.add(self._field_rule(rules, field)) for field in fields]
        members = in_any_order(rules, fields, written, separator='","')
        return f'{exactly(tool.name + "{")} {members} "}}"'

    def _field_rule(self, rules: Rules, field: Field) -> str:
        choices = [field.value] if field.value else []
        if field.text:
            text = rules.first_match(field.text + escape(self._quote))
            choices.append(f"{exactly(self._quote)} {text}")
        return f"{exactly(field.key + ':')} ({' | '.join(choices)})"
