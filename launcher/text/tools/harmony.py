"""gpt-oss's format: a message whose header names the tool, before or after the channel.

<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
"""

from collections.abc import Sequence

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder
from launcher.text.parsing.reader import Parse, Reader, escape
from launcher.text.tools.calls import Calls
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule, read_json_arguments

_HEADER_REST = r"(?:<\|channel\|>commentary)?(?:(?: | ?<\|constrain\|>)json)?<\|message\|>"


class BareRecipient(ToolFormat):
    """A slip: the header names the tool without `functions.`."""

    call_open = opening = " to="
    place = "header"

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        header = yield from reader.expect(NAME + r"(?:[ <].{0,80}?)??<\|message\|>")
        calls.begin(header[1])
        yield from read_json_arguments(reader, calls)

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        return f"/{escape(tool.name)}{_HEADER_REST}/ {json_arguments_rule(builder, tool)}"


class Harmony(BareRecipient):
    """The regular form. `opening` leaves out the channel, which may come before or after it."""

    call_open = "<|channel|>commentary to=functions."
    opening = r" to=functions\."
    inner_markers = ("<|constrain|>",)
    stop_markers = ("<|call|>",)
    parallel = False

    @property
    def slips(self) -> Sequence[ToolFormat]:
        return (BareRecipient(),)
