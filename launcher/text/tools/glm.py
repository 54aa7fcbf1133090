"""GLM's format. Before 4.7, each tag has a line of its own.

<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
"""

from launcher.text.tools.tagged import TaggedFormat


class Glm(TaggedFormat):
    call_open, call_close = "<tool_call>", "</tool_call>"
    key_open, key_close, value_close = "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"
    stop_markers = ("<|observation|>",)
