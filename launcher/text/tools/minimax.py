"""MiniMax M2's format.

<minimax:tool_call>
<invoke name="f">
<parameter name="a">1</parameter>
</invoke>
</minimax:tool_call>
"""

from launcher.text.tools.tagged import TaggedFormat


class MiniMax(TaggedFormat):
    section_open, section_close = "<minimax:tool_call>\n", "\n</minimax:tool_call>"
    call_open, call_close = '<invoke name="', "</invoke>"
    bare_open = call_open
    required_markers = ("<minimax:tool_call>",)
    name_close = '">'
    key_open, key_close, value_close = '<parameter name="', '">', "</parameter>"
