"""Formats that put each argument between tags, and write strings as they are."""

import json

import regex

from launcher.text.conversation import Tool
from launcher.text.reader import END, SPACE, Malformed, Parse, Reader, Sink, escape, loose
from launcher.text.rules import Rules, markup, pattern
from launcher.text.tools.calls import Calls
from launcher.text.tools.fields import Field, in_any_order, list_fields
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule, read_json_arguments
from launcher.text.tools.signatures import ANY_TYPE, OTHER_KEYS, Types, type_of
from launcher.text.tools.values import SCALAR, WORDS, Values, quoted, within_string

_KEY = r"(?P<key>[^<>\n]{1,256}?)"
_SCALAR_TYPES = {"true": "boolean", "false": "boolean", "null": "null"}


class TaggedFormat(ToolFormat):
    """A call is NAME `name_close`, then `key_open` KEY `key_close` VALUE `value_close` for each."""

    name_close = key_open = key_close = value_close = ""
    string_key_close = ""  # stands for `key_close` before a string, if the format marks those
    padding = ""  # on each side of a value, and no part of it

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, self.key_open, self.key_close, self.value_close)

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        first = rf"{SPACE}(?:{self._key}|{self._last}|(?P<json>\{{))"
        head = yield from reader.expect(f"{SPACE}{NAME}(?P<end>{loose(self.name_close)}){first}")
        reader.at = head.end("end")
        signature = calls.begin(head[1])
        if head["json"]:
            yield from read_json_arguments(reader, calls)
            return
        separator = ""
        while found := (yield from reader.accept(SPACE + self._key)):
            calls.write(f"{separator}{quoted(found['key'])}: ")
            types = signature.get(found["key"], signature.get(OTHER_KEYS, ANY_TYPE))
            if self.string_key_close:
                is_string = found[0].endswith(self.string_key_close)
                types = frozenset({"string"}) if is_string else ANY_TYPE - {"string"}
            if self.padding:
                yield from reader.accept(escape(self.padding))
            yield from self._read_value(reader, calls.write, types)
            separator = ", "

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        head = escape(tool.name) + pattern(self.name_close)
        fields = list_fields(rules, tool)
        if fields is None:
            return f"/{head}/ {json_arguments_rule(rules, tool)} {markup(self._ending)}"
        # Each part takes the "<" of the next tag with it, so a closing tag alone is still data.
        written = [rules.add(self._field_rule(rules, field)) for field in fields]
        return rf"/{head}\n?</ {in_any_order(rules, fields, written)} {markup(self._ending[2:])}"

    @property
    def closing_rule(self) -> str:
        return ""  # `call_rule` has it

    @property
    def _ending(self) -> str:
        return "\n" + self.call_close.lstrip()

    @property
    def _key(self) -> str:
        closings = "|".join(map(loose, filter(None, [self.key_close, self.string_key_close])))
        return f"{escape(self.key_open)}{_KEY}(?:{closings})"

    @property
    def _last(self) -> str:
        first_line = self.call_close.strip().partition("\n")[0]
        return f"(?:{escape(first_line)}|{END})"

    @property
    def _value_end(self) -> str:
        """A closing tag ends a value only before the next key or the end of the call."""
        padding = f"(?:{escape(self.padding)})?" if self.padding else ""
        return f"(?P<close>{padding}{escape(self.value_close)}){SPACE}(?:{self._key}|{self._last})"

    def _read_value(self, reader: Reader, write: Sink, types: Types) -> Parse[None]:
        space = "" if "string" in types else SPACE
        if found := (yield from reader.peek(f"{space}({SCALAR}){space}{self._value_end}")):
            scalar = WORDS.get(found[1], found[1])
            if _SCALAR_TYPES.get(scalar, "number") in types or "string" not in types:
                reader.at = found.end("close")
                write(scalar)
                return
        nested = types & {"array", "object"} and (yield from reader.peek(SPACE + r"[\[{]"))
        if nested and "string" not in types:
            yield from Values(reader, write).value()
            yield from reader.expect(SPACE + escape(self.value_close))
        elif nested:
            pieces: list[str] = []
            yield from self._read_text(reader, pieces.append)
            write(_as_json("".join(pieces), types))
        else:
            write('"')
            yield from self._read_text(reader, within_string(write))
            write('"')

    def _read_text(self, reader: Reader, sink: Sink) -> Parse[None]:
        start = reader.at
        while True:
            found = yield from reader.through(self._value_end, sink)
            quotes_a_key = bool(regex.search(self._key, reader.text[start : found.start()]))
            reader.at = found.end("close")
            if not (yield from self._is_quoted(reader, quotes_a_key)):
                return
            sink(found["close"])

    def _is_quoted(self, reader: Reader, quotes_a_key: bool) -> Parse[bool]:
        """Whether the tags just read were part of the value, as when an agent edits a parser.

        They were if a later closing tag would otherwise close nothing.
        """
        start, depth = reader.at, 0
        while found := (yield from reader.until(f"{self._value_end}|{self._key}")):
            reader.at = found.end("close") if found["close"] else found.end()
            depth += -1 if found["close"] else 1
            if depth < 0 or not quotes_a_key:
                break
        reader.at = start
        if not found and reader.cut_off:
            closings = "|".join(map(loose, filter(None, [self.call_close, self.section_close])))
            following = f"(?:{SPACE}(?:{closings}))+{SPACE}(?:{loose(self.call_open)}|$)"
            if quotes_a_key or not (yield from reader.peek(following)):
                raise Malformed
        return depth < 0

    def _field_rule(self, rules: Rules, field: Field) -> str:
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


def _as_json(text: str, types: Types) -> str:
    try:
        value = json.loads(text)
        fits = type_of(value) in types
        return json.dumps(value, allow_nan=False) if fits else quoted(text)
    except (ValueError, RecursionError):
        return quoted(text)
