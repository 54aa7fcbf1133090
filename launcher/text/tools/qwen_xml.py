"""The XML format of Qwen3-Coder, Qwen3.5 and later, Nemotron and Step.

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

from collections.abc import Sequence

from launcher.text.tools.format import ToolFormat
from launcher.text.tools.hermes import Hermes
from launcher.text.tools.tagged import TaggedFormat


class QwenXml(TaggedFormat):
    """Each call has its own `<tool_call>` section, and each value has lines of its own."""

    section_open = "<tool_call>\n"
    section_close = "\n</tool_call>"
    call_open = "<function="
    call_close = "</function>"
    section_per_call = True
    bare_open = call_open
    required_markers = ("<tool_call>",)
    name_close = ">"
    key_open = "<parameter="
    key_close = ">"
    value_close = "</parameter>"
    padding = "\n"
    misspelt_value_close = r"</parameter(?:/|[0-9]{1,2})?>?"
    drops_value_close = True

    @property
    def slips(self) -> Sequence[ToolFormat]:
        return (Hermes(),)


class SeedXml(QwenXml):
    """Seed-OSS's variant, with a tag of its own and no line breaks around a value."""

    section_open = "<seed:tool_call>\n"
    section_close = "\n</seed:tool_call>"
    required_markers = ("<seed:tool_call>",)
    padding = ""
