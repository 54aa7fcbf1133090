"""Qwen's JSON format, first used by the Hermes models.

<tool_call>
{"name": "f", "arguments": {"a": 1}}
</tool_call>
"""

from launcher.text.tools.envelope import EnvelopeFormat


class Hermes(EnvelopeFormat):
    call_open, call_close = "<tool_call>\n{", "\n</tool_call>"
