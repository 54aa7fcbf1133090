"""Formats that put each argument between tags, and write strings as they are."""

from dataclasses import replace
from functools import cached_property

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder, markup, pattern
from launcher.text.parsing.reader import END, NEVER, SPACE, Parse, Reader, escape, loose
from launcher.text.tools.calls import Calls
from launcher.text.tools.fields import Field, in_any_order, list_fields
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule, read_json_arguments
from launcher.text.tools.tagged_values import TaggedValues, TagPatterns

_KEY = r"(?P<key>[^<>\n]{1,256}?)"


class TaggedFormat(ToolFormat):
    """A call is NAME `name_close`, then `key_open` KEY `key_close` VALUE `value_close` for each."""

    name_close = key_open = key_close = value_close = ""
    string_key_close = ""  # stands for `key_close` before a string, if the format marks those
    padding = ""  # on each side of a value, and no part of it
    # Slips that this family's models make.
    untyped_key_close = ""  # stands for either of the marked ones
    misspelt_value_close = ""  # a pattern
    drops_value_close = False

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, self.key_open, self.key_close, self.value_close)

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        name, first_key = yield from self.read_head(reader, calls)
        signature = calls.begin(name)
        if not first_key and (yield from reader.peek(SPACE + r"\{")):
            yield from read_json_arguments(reader, calls)
            return
        tags = self._held_tags if calls.held else self._tags
        values = TaggedValues(reader, calls, signature, tags)
        if first_key:
            yield from values.read_one(first_key, signature.member(first_key).types)
        yield from values.read_all()

    def read_head(self, reader: Reader, calls: Calls) -> Parse[tuple[str, str | None]]:
        """Read the tool's name. Return it, with the first key if that had to be read too."""
        first = rf"{SPACE}(?:{self._tags.key}|{self._last}|\{{)"
        head = yield from reader.expect(f"{SPACE}{NAME}(?P<end>{loose(self.name_close)}){first}")
        reader.at = head.end("end")
        return head[1], None

    def call_rule(self, rules: GrammarBuilder, tool: Tool) -> str:
        head = escape(tool.name) + pattern(self.name_close)
        fields = list_fields(rules, tool)
        if fields is None:
            return f"/{head}/ {json_arguments_rule(rules, tool)} {markup(self._ending)}"
        # Each part takes the "<" of the next tag with it, so a closing tag alone is still data.
        written = {field.key: rules.add(self._field_rule(rules, field)) for field in fields}
        arguments = in_any_order(rules, written, [field.key for field in fields if field.required])
        return rf"/{head}\n?</ {arguments} {markup(self._ending[2:])}"

    @property
    def closing_rule(self) -> str:
        return ""  # `call_rule` has it

    @property
    def _ending(self) -> str:
        return "\n" + self.call_close.lstrip()

    @property
    def _last(self) -> str:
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
        following = f"{SPACE}(?:{key}|{self._last})"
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
    def _held_tags(self) -> TagPatterns:
        """Build the patterns that end a value exactly where `_field_rule` does."""
        ending = rf"(?P<close>(?:{escape(self.padding)})?{escape(self.value_close)})\n?<"
        return replace(self._tags, string_end=ending, json_end=ending)

    def _field_rule(self, rules: GrammarBuilder, field: Field) -> str:
        def key(closing: str) -> str:
            return f"/{escape(self.key_open[1:] + field.key)}{pattern(closing)}{padding}/"

        padding = escape(self.padding)
        closing = rf"{escape(self.value_close)}\n?<"
        choices = []
        if field.text:
            text = rules.first_match(rf"{field.text}(?:{padding})?{closing}")
            choices.append(f"{key(self.string_key_close or self.key_close)} {text}")
        if field.value and (self.string_key_close or not field.text):
            choices.append(f"{key(self.key_close)} {field.value} /{padding}{closing}/")
        elif field.value:
            choices.append(f"{key(self.key_close)} {rules.first_match(f'null{padding}{closing}')}")
        return " | ".join(choices)
