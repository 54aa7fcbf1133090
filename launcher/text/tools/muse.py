"""The format of Muse Spark and Muse Glimmer. Each call is the text of a message of its own.

<atem:function_calls>
<atem:invoke name="f">
<atem:parameter name="a">1</atem:parameter>
</atem:invoke>
</atem:function_calls>
"""

from launcher.text.tools.tagged import TaggedFormat


class Muse(TaggedFormat):
    section_open = "<atem:function_calls>\n"
    section_close = "\n</atem:function_calls>"
    call_open = '<atem:invoke name="'
    call_close = "</atem:invoke>"
    bare_open = call_open
    name_close = '">'
    key_open = '<atem:parameter name="'
    key_close = '">'
    value_close = "</atem:parameter>"
