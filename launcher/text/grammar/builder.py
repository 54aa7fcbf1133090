"""Writing a grammar in llguidance's Lark syntax.

Grammars match text, never token ids. The engine's vocabulary gives the model's markers their text,
so a marker is matched in the same way whether it is one token or several.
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
    """Collects the rules of one grammar. A method that adds a rule returns the rule's name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size_bytes = 0
        self._num_branches = 0

    def next_rule_name(self) -> str:
        """Return the name that the next rule will get, so that the rule can refer to itself."""
        return f"r{len(self._lines)}"

    def add(self, body: str, suffix: str = "") -> str:
        """Add a rule. `suffix` follows its name, for llguidance's options and parameters."""
        name = self.next_rule_name()
        self._lines.append(f"{name}{suffix}: {body}")
        self._size_bytes += len(body)
        self._num_branches = max(self._num_branches, body.count(" | "))
        if self._size_bytes > MAX_GRAMMAR_BYTES:
            raise BadPrompt(f"its grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes")
        return name

    def first_match(self, pattern: str) -> str:
        """Add a lazy rule, which ends at the first place where the regex matches."""
        return self.add(f"/{pattern}/", "[lazy]")

    def json(self, schema: Schema, strict: bool, indented: bool = False) -> str:
        """Add a rule for JSON that fits a schema. Unless `strict`, skip unsupported keywords."""
        options = {**(_INDENTED if indented else _ONE_LINE), "lenient": not strict}
        self._num_branches = max(self._num_branches, _count_branches(schema))
        enforced = {**_without_idle_keywords(schema), "x-guidance": options}
        return self.add(f"%json {json.dumps(enforced)}")

    def grammar(self, start: str) -> Grammar:
        """Return the finished grammar, whose start rule is the expression `start`."""
        # With forcing, llguidance would choose the tokens of fixed text. The model chooses better.
        text = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])
        return Grammar(text, self._num_branches)


def _without_idle_keywords(node: Any) -> Any:
    """Copy a schema without the keywords that constrain nothing. llguidance refuses some."""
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
    """Return whether a schema keyword with this value constrains nothing."""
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


def marker_rule(text: str) -> str:
    """Return a grammar expression for a format's marker, with its line breaks optional.

    The line breaks vary among a family's models.
    """
    return f"/{marker_pattern(text)}/" if text else ""


def marker_pattern(text: str) -> str:
    """Return a regex for a format's marker, with its line breaks optional."""
    return r"\n?".join(map(escape, text.split("\n")))


def literal_rule(text: str) -> str:
    """Return a grammar expression for exactly this text."""
    return f"/{escape(text)}/" if text else ""
