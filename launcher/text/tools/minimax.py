"""MiniMax M2's format.

<minimax:tool_call>
<invoke name="f">
<parameter name="a">1</parameter>
</invoke>
</minimax:tool_call>
"""

from launcher.text.tools.tagged import TaggedFormat


class MiniMax(TaggedFormat):
    section_open = "<minimax:tool_call>\n"
    section_close = "\n</minimax:tool_call>"
    call_open = '<invoke name="'
    call_close = "</invoke>"
    bare_open = call_open
    required_markers = ("<minimax:tool_call>",)
    name_close = '">'
    key_open = '<parameter name="'
    key_close = '">'
    value_close = "</parameter>"
