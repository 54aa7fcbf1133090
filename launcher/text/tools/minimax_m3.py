"""MiniMax M3's format: nested XML elements, with one token (here `@`) before every tag.

@<tool_call>
@<invoke name="f">@<a>1@</a>@<b>@<item>x@</item>@<item>y@</item>@</b>@</invoke>
@</tool_call>

The template leaves out a property that is null.
"""

import json
from functools import partial
from typing import Any

from launcher.text.conversation import Schema, Tool
from launcher.text.grammar.builder import GrammarBuilder, literal_rule
from launcher.text.parsing.reader import SPACE, Malformed, Parse, Reader, Sink, escape
from launcher.text.tools.calls import Calls
from launcher.text.tools.fields import (
    has_plain_keys,
    has_plain_references,
    in_any_order,
    json_rule,
    string_pattern,
)
from launcher.text.tools.format import (
    NAME,
    NO_PARAMETERS,
    NOTES,
    ToolFormat,
    json_arguments_rule,
    read_json_arguments,
)
from launcher.text.tools.schema_types import SchemaTypes, resolve
from launcher.text.tools.signatures import Signature
from launcher.text.tools.unquoted import read_unquoted
from launcher.text.tools.values import MAX_DEPTH, quoted

NAMESPACE = "]<]minimax[>["

_PREFIX = escape(NAMESPACE)
_OPENING_TAG = rf"{SPACE}{_PREFIX}<(?P<key>[^<>\n/][^<>\n]{{0,255}})>"
_CLOSING_TAG = rf"(?P<close>{_PREFIX}</(?P<key>[^<>\n]{{1,256}})>)"
_ITEM = "item"

# Past these limits, a grammar has the model write a value as JSON inside its element.
_MAX_RULE_DEPTH = 10
_MAX_COUNTED_ITEMS = 64


class MiniMaxM3(ToolFormat):
    """Arguments are nested elements, so the tool's schema decides the type of each."""

    section_open = f"{NAMESPACE}<tool_call>\n"
    section_close = f"\n{NAMESPACE}</tool_call>"
    call_open = f'{NAMESPACE}<invoke name="'
    call_close = f"{NAMESPACE}</invoke>"
    bare_open = call_open

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        head = yield from reader.expect(NAME + '">')
        signature = calls.begin(head[1])
        if (yield from reader.peek(SPACE + r"\{")):
            yield from read_json_arguments(reader, calls)
        else:
            yield from _read_children(reader, calls.write, signature, is_array=False, depth=0)

    @property
    def closing_rule(self) -> str:
        return literal_rule("</invoke>")  # the rule before a tag takes the tag's prefix

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        head = literal_rule(tool.name + '">')
        schema = tool.parameters or NO_PARAMETERS
        is_plain = has_plain_keys(schema) and has_plain_references(schema)
        if is_plain and (members := _ElementRules(builder, tool).members(schema)):
            return f"{head} {members}"
        return f"{head} {json_arguments_rule(builder, tool)} /{_PREFIX}/"


def _read_children(
    reader: Reader, write: Sink, signature: Signature, is_array: bool, depth: int
) -> Parse[None]:
    """Read elements up to their parent's closing tag, and write them without brackets."""
    if depth > MAX_DEPTH:
        raise Malformed
    separator = ""
    while match := (yield from reader.accept(_OPENING_TAG)):
        key = match["key"]
        write(separator if is_array else f"{separator}{quoted(key)}: ")
        child = signature.item if is_array else signature.member(key)
        yield from _read_element(reader, write, key, child, depth + 1)
        separator = ", "


def _read_element(
    reader: Reader, write: Sink, key: str, signature: Signature, depth: int
) -> Parse[None]:
    """Read an element from after its opening tag through its closing one."""
    types = signature.types
    child = yield from reader.peek(_OPENING_TAG)
    is_empty = not child and (yield from reader.peek(SPACE + _CLOSING_TAG))
    if child or (is_empty and "string" not in types and types & {"array", "object"}):
        has_items = not child or (child["key"] == _ITEM and not signature.declares(_ITEM))
        is_array = "array" in types and (has_items or "object" not in types)
        write("[" if is_array else "{")
        yield from _read_children(reader, write, signature, is_array, depth)
        write("]" if is_array else "}")
        closing = yield from reader.expect(SPACE + _CLOSING_TAG)
        if closing["key"] != key:
            raise Malformed
    elif is_empty and "null" in types and "string" not in types:
        yield from reader.expect(SPACE + _CLOSING_TAG)
        write("null")
    else:
        yield from read_unquoted(
            reader, write, types, _CLOSING_TAG, partial(_read_text, reader, key)
        )


def _read_text(reader: Reader, key: str, sink: Sink) -> Parse[None]:
    """Read a string through the closing tag of `key`. Other closing tags are part of the string."""
    while (match := (yield from reader.through(_CLOSING_TAG, sink)))["key"] != key:
        sink(match[0])


class _ElementRules:
    """Writes the grammar of one tool's elements. Each rule ends with the next tag's prefix."""

    def __init__(self, builder: GrammarBuilder, tool: Tool) -> None:
        self._builder = builder
        self._tool = tool
        self._root = tool.parameters or NO_PARAMETERS
        self._schema_types = SchemaTypes(self._root)
        self._json_rules: dict[str, str] = {}
        self._nested_rules: dict[tuple[int, int], str | None] = {}  # by schema id and depth

    def members(self, schema: Schema, depth: int = 0) -> str | None:
        """Return the rule for an object's elements, or None if they cannot express its schema."""
        if not has_plain_keys(schema):
            return None
        elements = {}
        for key, value_schema in schema["properties"].items():
            element = self._element(key, value_schema, depth)
            if element is None:
                return None
            elements[key] = element
        return f"/{_PREFIX}/ {in_any_order(self._builder, elements, schema.get('required', ()))}"

    def _element(self, key: str, schema: Any, depth: int) -> str | None:
        """Return the rule for one element with its tags, or None if the schema needs JSON."""
        content = self._content(schema, depth + 1)
        if content is None:
            return None
        return self._builder.add(
            rf"{literal_rule(f'<{key}>')} ({content}) /{escape(f'</{key}>')}\n?{_PREFIX}/"
        )

    def _content(self, schema: Any, depth: int) -> str | None:
        """Return the expression for what lies between an element's tags, or None."""
        if not isinstance(schema, dict):
            return None
        types = self._schema_types.of(schema)
        if "string" not in types:
            if nested := self._nested(schema, depth):
                takes_null = "null" in types and "nullable" not in schema
                return f"{nested} | /null{_PREFIX}/" if takes_null else nested
            return f"{self._json(schema)} /{_PREFIX}/"
        text = string_pattern(schema, self._root, self._tool.strict)
        if not text or not types <= {"string", "null"}:
            return None
        if "null" in types and "nullable" not in schema:
            text = f"(?:{text}|null)"
        return self._builder.first_match(text + _PREFIX)

    def _json(self, schema: Schema) -> str:
        """Return the rule for a value as JSON. Values with equal schemas share one."""
        constraints = {key: value for key, value in schema.items() if key not in NOTES}
        key = json.dumps(constraints)
        if key not in self._json_rules:
            self._json_rules[key] = json_rule(self._builder, constraints, self._tool)
        return self._json_rules[key]

    def _nested(self, schema: Any, depth: int) -> str | None:
        """Return the rule for an array or object as child elements, if they can express it."""
        if not isinstance(schema, dict) or depth > _MAX_RULE_DEPTH:
            return None
        key = (id(schema), depth)
        if key not in self._nested_rules:
            self._nested_rules[key] = self._write_nested(schema, depth)
        return self._nested_rules[key]

    def _write_nested(self, schema: Schema, depth: int) -> str | None:
        keywords = schema.keys() - NOTES
        if keywords == {"$ref"}:
            return self._nested(resolve(schema["$ref"], self._root), depth + 1)
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            choices = [choice for choice in schema["anyOf"] if choice != {"type": "null"}]
            return self._nested(choices[0], depth + 1) if len(choices) == 1 else None
        if schema.get("type") in ("object", ["object", "null"]):
            return self.members(schema, depth)
        is_array = schema.get("type") in ("array", ["array", "null"])
        if is_array and keywords <= {"type", "items", "minItems", "maxItems"}:
            return self._items(schema, depth)
        return None

    def _items(self, schema: Schema, depth: int) -> str | None:
        """Return the expression for an array's `item` elements, or None if it needs JSON."""
        min_items = schema.get("minItems", 0)
        max_items = schema.get("maxItems", _MAX_COUNTED_ITEMS)
        if not (
            type(min_items) is type(max_items) is int
            and 0 <= min_items <= max_items <= _MAX_COUNTED_ITEMS
        ):
            return None
        item = self._element(_ITEM, schema.get("items"), depth) if max_items else None
        if item is None:
            return None
        return f"/{_PREFIX}/ {item}{{{min_items},{max_items if 'maxItems' in schema else ''}}}"
