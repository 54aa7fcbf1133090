"""Qwen's JSON format, first used by the Hermes models.

<tool_call>
{"name": "f", "arguments": {"a": 1}}
</tool_call>
"""

from collections.abc import Sequence

from launcher.text.tools.envelope import EnvelopeFormat, UnmarkedJson
from launcher.text.tools.format import ToolFormat


class ToolsTag(EnvelopeFormat):
    """A slip of Qwen2.5-Coder, which takes the tag from the prompt's list of tools."""

    call_open = "<tools>\n{"
    call_close = "\n</tools>"
    unmarked = True


class Hermes(EnvelopeFormat):
    call_open = "<tool_call>\n{"
    call_close = "\n</tool_call>"

    @property
    def slips(self) -> Sequence[ToolFormat]:
        return (ToolsTag(), UnmarkedJson())
