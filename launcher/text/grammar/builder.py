"""Writing a grammar in llguidance's Lark.

Grammars speak of text alone. The engine's vocabulary spells the model's markers out, so a marker
is matched in the same way whether it is one token or several.
"""

import json
from typing import Any

from launcher.memory.grammars import MAX_GRAMMAR_BYTES, Grammar
from launcher.text.conversation import Schema
from launcher.text.parsing.reader import escape
from launcher.text.prompt import BadPrompt

ANY_TEXT = "(?s:.*)"

# White space is bounded, or a model could write it for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,40}"}

# JSON Schema defines these. Any other `format`, such as pydantic's "path", is only a note.
_STANDARD_FORMATS = {
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


class GrammarBuilder:
    """Each method returns an expression for use in other rules."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._bytes = 0
        self._num_branches = 0

    def name(self) -> str:
        return f"r{len(self._lines)}"

    def add(self, body: str, suffix: str = "") -> str:
        name = self.name()
        self._lines.append(f"{name}{suffix}: {body}")
        self._bytes += len(body)
        self._num_branches = max(self._num_branches, body.count(" | "))
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise BadPrompt(f"its grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes")
        return name

    def first_match(self, pattern: str) -> str:
        return self.add(f"/{pattern}/", "[lazy]")

    def json(self, schema: Schema, strict: bool, indented: bool = False) -> str:
        """Unless `strict`, a keyword that cannot be enforced is passed over."""
        options = {**(_INDENTED if indented else _ONE_LINE), "lenient": not strict}
        self._num_branches = max(self._num_branches, _count_branches(schema))
        enforced = {**_without_idle_keywords(schema), "x-guidance": options}
        return self.add(f"%json {json.dumps(enforced)}")

    def grammar(self, start: str) -> Grammar:
        # Forcing would pick the tokens for fixed text, which the model does better.
        text = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])
        return Grammar(text, self._num_branches)


def _without_idle_keywords(node: Any) -> Any:
    """Return a copy of a schema without keywords that limit nothing. llguidance refuses some."""
    if isinstance(node, list):
        return [_without_idle_keywords(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {}
    for keyword, value in node.items():
        if keyword in ("const", "enum"):
            schema[keyword] = value
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            schema[keyword] = {name: _without_idle_keywords(item) for name, item in value.items()}
        elif not _is_idle(keyword, value):
            schema[keyword] = _without_idle_keywords(value)
    return schema


def _is_idle(keyword: str, value: object) -> bool:
    if keyword in ("description", "title", "$comment"):  # they would count towards the size limit
        return isinstance(value, str)
    if keyword == "format":
        return isinstance(value, str) and value not in _STANDARD_FORMATS
    # zod writes the first of these for every record.
    return (keyword, value) in (("propertyNames", {"type": "string"}), ("uniqueItems", False))


def _count_branches(schema: Schema) -> int:
    """Count a schema's properties and alternatives at every depth, since `allOf` may join them."""
    count = 0
    pending: list[object] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            branches = (node.get(keyword) for keyword in ("properties", "anyOf", "oneOf"))
            count += sum(len(branch) for branch in branches if isinstance(branch, dict | list))
            pending += node.values()
        elif isinstance(node, list):
            pending += node
    return count


def markup(text: str) -> str:
    """An expression for a format's own text. Its line breaks vary among a family's models."""
    return f"/{pattern(text)}/" if text else ""


def pattern(text: str) -> str:
    return r"\n?".join(map(escape, text.split("\n")))


def exactly(text: str) -> str:
    return f"/{escape(text)}/" if text else ""
