"""The format of Gemma 4 and FunctionGemma: JSON with bare keys, and a marker for a quote.

<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>
"""

from collections.abc import Sequence
from copy import copy

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder, literal_rule
from launcher.text.parsing.reader import Parse, Reader, escape
from launcher.text.tools.calls import Calls
from launcher.text.tools.fields import Field, in_any_order, list_fields
from launcher.text.tools.format import BARE_NAME, ToolFormat, json_arguments_rule
from launcher.text.tools.values import Values


class Gemma(ToolFormat):
    """`quote` is the marker around a string. `result_open` ends a turn of calls."""

    separator = ""

    def __init__(self, call_open: str, call_close: str, quote: str, result_open: str) -> None:
        self.call_open = f"{call_open}call:"
        self.call_close = call_close
        self._quote = quote
        self.inner_markers = (quote,)
        self.stop_markers = (result_open,)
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

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        fields = list_fields(builder, tool)
        if fields is None:
            return f"{literal_rule(tool.name)} {json_arguments_rule(builder, tool)}"
        rules_by_key = {
            field.key: builder.add(self._field_rule(builder, field)) for field in fields
        }
        required_keys = [field.key for field in fields if field.required]
        members = in_any_order(builder, rules_by_key, required_keys, separator='","')
        return f'{literal_rule(tool.name + "{")} {members} "}}"'

    def _field_rule(self, builder: GrammarBuilder, field: Field) -> str:
        """Return the expression for one `key:value` pair."""
        choices = [field.value] if field.value else []
        if field.text:
            text = builder.first_match(field.text + escape(self._quote))
            choices.append(f"{literal_rule(self._quote)} {text}")
        return f"{literal_rule(field.key + ':')} ({' | '.join(choices)})"
