"""GLM's format. Before 4.7, each tag has a line of its own.

<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
"""

from collections.abc import Sequence

from launcher.text.parsing.reader import SPACE, Malformed, Parse, Reader
from launcher.text.tools.calls import Calls
from launcher.text.tools.format import NAME, ToolFormat
from launcher.text.tools.hermes import Hermes
from launcher.text.tools.tagged import TaggedFormat


class Glm(TaggedFormat):
    call_open, call_close = "<tool_call>", "</tool_call>"
    key_open, key_close, value_close = "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"
    stop_markers = ("<|observation|>",)

    @property
    def slips(self) -> Sequence[ToolFormat]:
        return (Hermes(),)

    def read_head(self, reader: Reader, calls: Calls) -> Parse[tuple[str, str | None]]:
        """Also read a name that a stray `</arg_value>` follows, or a key with no opening tag."""
        if found := (yield from reader.accept(f"{SPACE}{NAME}</arg_value>")):
            return found[1], None
        unopened_key = f"{SPACE}{NAME}(?:(?:{SPACE}<tool_call>|[ \\n]){NAME})?</arg_key>"
        if found := (yield from reader.accept(unopened_key)):
            return (found[1], found[2]) if found[2] else _split_name(found[1], calls)
        return (yield from super().read_head(reader, calls))


def _split_name(text: str, calls: Calls) -> tuple[str, str]:
    """Split a tool's name from the key that is joined to it, if only one reading is offered."""
    readings = [
        (text[:length], text[length:])
        for length in range(1, len(text))
        if text[:length] in calls.tools and calls.tools[text[:length]].declares(text[length:])
    ]
    if len(readings) != 1:
        raise Malformed
    return readings[0]
