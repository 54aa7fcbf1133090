"""The base class of XML-like formats, which put each argument between tags and escape nothing."""

from dataclasses import replace
from functools import cached_property

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder, marker_pattern, marker_rule
from launcher.text.parsing.reader import END, NEVER, SPACE, Parse, Reader, escape, loose
from launcher.text.tools.calls import Calls
from launcher.text.tools.fields import Field, in_any_order, list_fields
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule, read_json_arguments
from launcher.text.tools.tagged_values import TaggedValues, TagPatterns

_KEY = r"(?P<key>[^<>\n]{1,256}?)"


class TaggedFormat(ToolFormat):
    """A format with its arguments in tags. A subclass usually only sets the markers.

    A call is NAME `name_close`, then `key_open` KEY `key_close` VALUE `value_close` for each
    argument. A line break in `key_close` divides it into the key's closing tag and the value's
    opening tag.
    """

    name_close = ""
    key_open = ""
    key_close = ""
    value_close = ""
    string_key_close = ""  # stands for `key_close` before a string, if the format marks those
    padding = ""  # written on each side of a value, and not part of it
    # Mistakes that this family's models make, and that the parser accepts.
    untyped_key_close = ""  # written in place of `key_close` or `string_key_close`
    misspelt_value_close = ""  # a regex that also matches misspellings of `value_close`
    drops_value_close = False  # `value_close` may be missing

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, self.key_open, self.key_close, self.value_close)

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        """Read the name and the tagged arguments, or a JSON object in their place."""
        name, first_key = yield from self.read_head(reader, calls)
        signature = calls.begin(name)
        if not first_key and (yield from reader.peek(SPACE + r"\{")):
            yield from read_json_arguments(reader, calls)
            return
        tags = self._constrained_tags if calls.is_constrained else self._tags
        values = TaggedValues(reader, calls, signature, tags)
        if first_key:
            yield from values.read_one(first_key, signature.member(first_key).types)
        yield from values.read_all()

    def read_head(self, reader: Reader, calls: Calls) -> Parse[tuple[str, str | None]]:
        """Read the tool's name. Return it, with the first key if that had to be read too."""
        first = rf"{SPACE}(?:{self._tags.key}|{self._call_end_pattern}|\{{)"
        head = yield from reader.expect(f"{SPACE}{NAME}(?P<end>{loose(self.name_close)}){first}")
        reader.at = head.end("end")
        return head[1], None

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        """Return the expression for tagged arguments, or for JSON if the schema needs that."""
        head = escape(tool.name) + marker_pattern(self.name_close)
        fields = list_fields(builder, tool)
        if fields is None:
            arguments = json_arguments_rule(builder, tool)
            return f"/{head}/ {arguments} {marker_rule(self._call_end_marker)}"
        # Each part takes the "<" of the next tag with it, so a closing tag alone is still data.
        rules_by_key = {
            field.key: builder.add(self._field_rule(builder, field)) for field in fields
        }
        arguments = in_any_order(
            builder, rules_by_key, [field.key for field in fields if field.required]
        )
        return rf"/{head}\n?</ {arguments} {marker_rule(self._call_end_marker[2:])}"

    @property
    def closing_rule(self) -> str:
        return ""  # `call_rule` includes the closing marker

    @property
    def _call_end_marker(self) -> str:
        return "\n" + self.call_close.lstrip()

    @property
    def _call_end_pattern(self) -> str:
        return f"(?:{escape(self.call_close)}|{END})"

    @cached_property
    def _tags(self) -> TagPatterns:
        """Build the patterns. A closing tag ends a string only before a key or the call's end."""
        key_close, _, value_open = self.key_close.partition("\n")
        if self.string_key_close:
            typed = f"(?P<string>{escape(self.string_key_close)})|(?P<json>{escape(key_close)})"
            closings = f"{typed}|{escape(self.untyped_key_close)}"
        else:
            closings = f"(?P<string>{NEVER})|(?P<json>{NEVER})|{escape(key_close)}"
        key = f"{escape(self.key_open)}{_KEY}(?:{closings})"
        close = (
            f"(?:{escape(self.padding)})?{self.misspelt_value_close or escape(self.value_close)}"
        )
        following = f"{SPACE}(?:{key}|{self._call_end_pattern})"
        call_close = escape(self.call_close)
        section_close = self.section_closing or NEVER
        tags = TagPatterns(
            key=key,
            value_open=SPACE + escape(value_open) if value_open else escape(self.padding),
            string_end=f"(?P<close>{close}){following}",
            json_end=f"(?P<close>(?:{close})?){following}",
            after_call=f"(?:{SPACE}(?:{call_close}|{section_close}))+{SPACE}(?:{self.opening}|$)",
        )
        if not self.drops_value_close:
            return tags
        return replace(
            tags,
            unclosed_key=rf"(?P<close>\n){key}",
            unclosed_call_end=rf"(?P<close>\n){call_close}{SPACE}(?:{section_close}|{END})",
        )

    @cached_property
    def _constrained_tags(self) -> TagPatterns:
        """The patterns under a grammar. They end a value exactly where `_field_rule` does."""
        ending = rf"(?P<close>(?:{escape(self.padding)})?{escape(self.value_close)})\n?<"
        return replace(self._tags, string_end=ending, json_end=ending)

    def _field_rule(self, builder: GrammarBuilder, field: Field) -> str:
        """Return the expression for one argument, from after its "<" through the next tag's."""

        def key(closing: str) -> str:
            return f"/{escape(self.key_open[1:] + field.key)}{marker_pattern(closing)}{padding}/"

        padding = escape(self.padding)
        closing = rf"{escape(self.value_close)}\n?<"
        choices = []
        if field.text:
            text = builder.first_match(rf"{field.text}(?:{padding})?{closing}")
            choices.append(f"{key(self.string_key_close or self.key_close)} {text}")
        if field.value and (self.string_key_close or not field.text):
            choices.append(f"{key(self.key_close)} {field.value} /{padding}{closing}/")
        elif field.value:
            choices.append(
                f"{key(self.key_close)} {builder.first_match(f'null{padding}{closing}')}"
            )
        return " | ".join(choices)
