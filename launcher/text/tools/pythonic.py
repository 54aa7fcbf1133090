"""Formats that write calls as Python does: LFM2.5's, and OLMo 3's.

<|tool_call_start|>[f(a=1, b='text'), g()]<|tool_call_end|>

<function_calls>f(a=1, b="text")
g()</function_calls>
"""

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import ANY_TEXT, GrammarBuilder, literal_rule
from launcher.text.parsing.reader import SPACE, Parse, Reader, loose
from launcher.text.tools.calls import Calls
from launcher.text.tools.fields import (
    has_plain_keys,
    has_plain_references,
    in_any_order,
    json_rule,
    string_pattern,
)
from launcher.text.tools.format import (
    BARE_NAME,
    NO_PARAMETERS,
    NOTES,
    ToolFormat,
    json_arguments_rule,
    read_json_arguments,
)
from launcher.text.tools.schema_types import SchemaTypes
from launcher.text.tools.values import Values

_SINGLE_QUOTED = r"""/'(?:[^'\\\n]|\\['"\\nrt])*'/"""


class Pythonic(ToolFormat):
    """Calls with keyword arguments. For a schema that needs JSON, the grammar has `f(**{...})`."""

    def __init__(self, section_open: str, section_close: str, separator: str = ", ") -> None:
        self.section_open = section_open
        self.section_close = section_close
        self.separator = separator

    @property
    def opening(self) -> str:
        return loose(self.section_open.replace(">[", ">\n["))

    @property
    def section_closing(self) -> str:
        return loose(self.section_close.replace("]<", "]\n<"))

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        head = yield from reader.expect(rf"{SPACE}{BARE_NAME}\(")
        calls.begin(head[1])
        if (yield from reader.accept(r"\*\*")):
            yield from read_json_arguments(reader, calls)
            yield from reader.expect(r"\)")
        else:
            yield from Values(reader, calls.write).keywords()

    def read_separator(self, reader: Reader) -> Parse[bool]:
        yield from reader.accept(f"{SPACE},")
        return bool((yield from reader.peek(rf"{SPACE}{BARE_NAME}\(")))

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        schema = tool.parameters or NO_PARAMETERS
        if not has_plain_keys(schema) or not has_plain_references(schema):
            return f'{literal_rule(tool.name + "(**")} {json_arguments_rule(builder, tool)} ")"'
        schema_types = SchemaTypes(schema)
        rules_by_key = {}
        for key, value_schema in schema["properties"].items():
            choices = [json_rule(builder, value_schema, tool)]
            types = schema_types.of(value_schema)
            if "string" in types and string_pattern(value_schema, schema, strict=True) == ANY_TEXT:
                choices.append(_SINGLE_QUOTED)
            if value_schema.keys() - NOTES == {"type"} and "boolean" in types:
                choices += ['"True"', '"False"']
            rules_by_key[key] = builder.add(f"{literal_rule(key + '=')} ({' | '.join(choices)})")
        keywords = in_any_order(builder, rules_by_key, schema.get("required", ()), separator='", "')
        return f'{literal_rule(tool.name + "(")} {keywords} ")"'
