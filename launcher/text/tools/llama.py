"""Llama 3's format: the whole answer is a call, with no marker.

{"name": "f", "parameters": {"a": 1}}
"""

from collections.abc import Sequence

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder, exactly
from launcher.text.parsing.reader import Parse, Reader
from launcher.text.tools.calls import Calls
from launcher.text.tools.envelope import EnvelopeFormat, UnmarkedJson
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule, read_json_arguments
from launcher.text.tools.pythonic import Pythonic


class FunctionTag(ToolFormat):
    """Llama 3.1's other format, which it also writes unasked: `<function=f>{"a": 1}</function>`."""

    call_open, call_close = "<function=", "</function>"

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        calls.begin((yield from reader.expect(NAME + ">"))[1])
        yield from read_json_arguments(reader, calls)

    def call_rule(self, rules: GrammarBuilder, tool: Tool) -> str:
        return f"{exactly(tool.name + '>')} {json_arguments_rule(rules, tool)}"


class Llama(EnvelopeFormat):
    call_open = "{"
    arguments_key = "parameters"
    stop_markers = ("<|eom_id|>",)
    required_markers = ('\n{"name"', '"parameters"')
    place = "start"
    parallel = False
    unmarked = True

    @property
    def slips(self) -> Sequence[ToolFormat]:
        return (UnmarkedJson(), FunctionTag(), Pythonic("[", "]"))
