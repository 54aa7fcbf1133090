"""The XML format of Qwen3-Coder, Qwen3.5 and later, Nemotron and Step.

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

from launcher.text.tools.tagged import TaggedFormat


class QwenXml(TaggedFormat):
    call_open, call_close = "<tool_call>\n<function=", "</function>\n</tool_call>"
    name_close = ">"
    key_open, key_close, value_close = "<parameter=", ">", "</parameter>"
    padding = "\n"
