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
    """The name follows the opening tag directly. Keys and values each have a pair of tags."""

    call_open = "<tool_call>"
    call_close = "</tool_call>"
    key_open = "<arg_key>"
    key_close = "</arg_key>\n<arg_value>"
    value_close = "</arg_value>"
    stop_markers = ("<|observation|>",)

    @property
    def slips(self) -> Sequence[ToolFormat]:
        return (Hermes(),)

    def read_head(self, reader: Reader, calls: Calls) -> Parse[tuple[str, str | None]]:
        """Also read a name that a stray `</arg_value>` follows, or a key with no opening tag."""
        if match := (yield from reader.accept(f"{SPACE}{NAME}</arg_value>")):
            return match[1], None
        unopened_key = f"{SPACE}{NAME}(?:(?:{SPACE}<tool_call>|[ \\n]){NAME})?</arg_key>"
        if match := (yield from reader.accept(unopened_key)):
            return (match[1], match[2]) if match[2] else _split_name(match[1], calls)
        return (yield from super().read_head(reader, calls))


def _split_name(text: str, calls: Calls) -> tuple[str, str]:
    """Split a tool's name from the key joined to it. Raise Malformed unless just one split fits."""
    readings = [
        (text[:length], text[length:])
        for length in range(1, len(text))
        if text[:length] in calls.tools and calls.tools[text[:length]].declares(text[length:])
    ]
    if len(readings) != 1:
        raise Malformed
    return readings[0]
