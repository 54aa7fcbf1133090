"""Llama 3's format: the whole completion is a call, with no marker.

{"name": "f", "parameters": {"a": 1}}
"""

from collections.abc import Sequence

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder, literal_rule
from launcher.text.parsing.reader import Parse, Reader
from launcher.text.tools.calls import Calls
from launcher.text.tools.envelope import EnvelopeFormat, UnmarkedJson
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule, read_json_arguments
from launcher.text.tools.pythonic import Pythonic


class FunctionTag(ToolFormat):
    """Llama 3.1's other format, which it also writes unasked: `<function=f>{"a": 1}</function>`."""

    call_open = "<function="
    call_close = "</function>"

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        head = yield from reader.expect(NAME + ">")
        calls.begin(head[1])
        yield from read_json_arguments(reader, calls)

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        return f"{literal_rule(tool.name + '>')} {json_arguments_rule(builder, tool)}"


class Llama(EnvelopeFormat):
    """An unmarked JSON object at the start of the completion."""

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
