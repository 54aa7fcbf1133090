"""DeepSeek's formats. V3 and R1 fence the JSON, V3.1 does not, and later models use DSML tags.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": 1}<｜tool▁call▁end｜>...

<｜DSML｜function_calls>
<｜DSML｜invoke name="f">
<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>
"""

from collections.abc import Sequence

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder, literal_rule
from launcher.text.parsing.reader import SPACE, Malformed, Parse, Reader, loose
from launcher.text.tools.calls import Calls
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule, read_json_arguments
from launcher.text.tools.tagged import TaggedFormat


class DeepSeek(ToolFormat):
    """DeepSeek V3.1's format: the name, a separator token, and JSON."""

    section_open = "<｜tool▁calls▁begin｜>"
    section_close = "<｜tool▁calls▁end｜>"
    call_open = "<｜tool▁call▁begin｜>"
    call_close = "<｜tool▁call▁end｜>"
    name_close = "<｜tool▁sep｜>"
    inner_markers = (name_close,)
    bare_open = call_open

    @property
    def slips(self) -> Sequence[ToolFormat]:
        return (FencedDeepSeek(),)

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        head = yield from reader.expect(SPACE + NAME + SPACE + loose(self.name_close))
        if not (yield from reader.peek(SPACE + r"\{")):
            raise Malformed  # in V3's format, this name is the word "function"
        calls.begin(head[1])
        yield from read_json_arguments(reader, calls)

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        return f"{literal_rule(tool.name + self.name_close)} {json_arguments_rule(builder, tool)}"


class FencedDeepSeek(DeepSeek):
    """The format of DeepSeek V3 and R1, with the JSON in a Markdown code block."""

    call_open = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
    call_close = "\n```<｜tool▁call▁end｜>"
    name_close = "\n```json\n"
    bare_open = call_open

    @property
    def slips(self) -> Sequence[ToolFormat]:
        return ()


class Dsml(TaggedFormat):
    """DeepSeek's tag format. Versions differ in the section's name and a space before tag names."""

    name_close = '">'
    key_close = '" string="false">'
    string_key_close = '" string="true">'
    untyped_key_close = '">'

    def __init__(self, section: str, space: str = "") -> None:
        tag = f"｜DSML｜{space}"
        self.section_open = f"<{tag}{section}>\n"
        self.section_close = f"\n</{tag}{section}>"
        self.call_open = f'<{tag}invoke name="'
        self.call_close = f"</{tag}invoke>"
        self.key_open = f'<{tag}parameter name="'
        self.value_close = f"</{tag}parameter>"
        self.bare_open = self.call_open
        self.required_markers = (self.section_open.strip(),)
        self.section_open_pattern = f"<{tag}[a-z_]{{0,12}}calls>"
        self.section_close_pattern = f"</{tag}[a-z_]{{0,12}}calls>"
