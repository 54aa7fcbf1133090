"""Small templates, our own, for more families' tool formats."""

from tests.support.chat import Family

M3 = "]<]minimax[>["

_ELEMENTS = (
    "{% for key, value in arguments.items() | list recursive %}"
    "@<{{ key }}>{% if value is mapping %}{{ loop(value.items() | list) }}"
    "{% elif value is string %}{{ value }}"
    "{% elif value is sequence %}{% set nested = loop %}"
    "{% for item in value %}{{ nested([('item', item)]) }}{% endfor %}"
    "{% else %}{{ value | tojson }}{% endif %}@</{{ key }}>{% endfor %}"
)
_KEYWORDS = (
    "{{ name }}({% for key, value in arguments.items() %}{{ key }}={{ value | tojson }}"
    "{{ '' if loop.last else ', ' }}{% endfor %})"
)

NEWER_FAMILIES = {
    "minimax-m3": Family(
        ('{# <mm:think> #}@<invoke name="{{ name }}">' + _ELEMENTS + "@</invoke>").replace("@", M3),
        f"{M3} <tool_call> </tool_call> <mm:think> </mm:think>",
        (f"{M3}<tool_call>\n", f"\n{M3}</tool_call>"),
    ),
    "muse": Family(
        '<atem:invoke name="{{ name }}">\n{% for key, value in arguments.items() %}'
        '<atem:parameter name="{{ key }}">{{ value if value is string else value | tojson }}'
        "</atem:parameter>\n{% endfor %}</atem:invoke>",
        section=("<atem:function_calls>\n", "\n</atem:function_calls>"),
    ),
    "seed": Family(
        "<seed:tool_call>\n<function={{ name }}>\n{% for key, value in arguments.items() %}"
        "<parameter={{ key }}>{{ value if value is string else value | tojson }}</parameter>\n"
        "{% endfor %}</function>\n</seed:tool_call>",
        "<seed:tool_call> </seed:tool_call>",
    ),
    "lfm": Family(
        _KEYWORDS,
        "<|tool_call_start|> <|tool_call_end|>",
        ("<|tool_call_start|>[", "]<|tool_call_end|>"),
        separator=", ",
    ),
    "olmo": Family(_KEYWORDS, section=("<function_calls>", "</function_calls>")),
    "inkling": Family(
        '{{ name }}<|content_invoke_tool_json|>{"name":"{{ name }}","args":'
        "{{ arguments | tojson }}}<|end_message|>",
        "<|message_model|> <|content_thinking|> <|content_text|> <|content_invoke_tool_json|> "
        "<|end_message|>",
        separator="<|message_model|>",
    ),
}
