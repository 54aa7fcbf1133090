"""The format of Gemma 4 and FunctionGemma: JSON with bare keys, and a marker for a quote.

<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>
"""

from collections.abc import Sequence
from copy import copy

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder, exactly
from launcher.text.parsing.reader import Parse, Reader, escape
from launcher.text.tools.calls import Calls
from launcher.text.tools.fields import Field, in_any_order, list_fields
from launcher.text.tools.format import BARE_NAME, ToolFormat, json_arguments_rule
from launcher.text.tools.values import Values


class Gemma(ToolFormat):
    separator = ""

    def __init__(self, call_open: str, call_close: str, quote: str, result_open: str) -> None:
        self.call_open, self.call_close, self._quote = f"{call_open}call:", call_close, quote
        self.inner_markers, self.stop_markers = (quote,), (result_open,)
        self._marker = call_open

    @property
    def slips(self) -> Sequence[ToolFormat]:
        """List this format with half of its opening: only the marker, or only `call:`."""
        halves = [copy(self), copy(self)]
        halves[0].call_open = self._marker
        halves[1].call_open = "call:"
        return halves

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        head = yield from reader.expect(rf" ?{BARE_NAME} ?([{{(])")
        calls.begin(head[1])
        values = Values(reader, calls.write, self._quote)
        yield from (values.members() if head[2] == "{" else values.keywords())

    def call_rule(self, rules: GrammarBuilder, tool: Tool) -> str:
        fields = list_fields(rules, tool)
        if fields is None:
            return f"{exactly(tool.name)} {json_arguments_rule(rules, tool)}"
        written = {field.key: rules.add(self._field_rule(rules, field)) for field in fields}
        required_keys = [field.key for field in fields if field.required]
        members = in_any_order(rules, written, required_keys, separator='","')
        return f'{exactly(tool.name + "{")} {members} "}}"'

    def _field_rule(self, rules: GrammarBuilder, field: Field) -> str:
        choices = [field.value] if field.value else []
        if field.text:
            text = rules.first_match(field.text + escape(self._quote))
            choices.append(f"{exactly(self._quote)} {text}")
        return f"{exactly(field.key + ':')} ({' | '.join(choices)})"
