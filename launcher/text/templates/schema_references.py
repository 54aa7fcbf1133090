"""Inlining a JSON Schema's references, for chat templates that cannot follow them."""

import json
from collections.abc import Mapping
from typing import Any

from launcher.text.conversation import Schema
from launcher.text.tools.schema_types import resolve

_DEFINITIONS = ("$defs", "definitions")
# The keywords whose value names schemas, and those whose value is a schema or a list of them.
SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", *_DEFINITIONS}
SCHEMA_LISTS = {
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames"),
}

_MAX_GROWTH = 4  # references that fan out would otherwise grow exponentially
_MAX_DEPTH = 32
_ANNOTATIONS = {"description", "title", "default"}


class _TooLarge(Exception):
    """Inlining would make the schema too large or too deep."""

    pass


def inline_references(schema: Schema) -> Schema:
    """Replace each `$ref` by its target, and pydantic's optional `anyOf` by `nullable`.

    A recursive reference stays, and so do the definitions. A schema that would grow to several
    times its size is returned as it is.
    """
    inliner = _Inliner(schema)
    body = {keyword: value for keyword, value in schema.items() if keyword not in _DEFINITIONS}
    try:
        inlined: dict[str, Any] = inliner.inline(body, ("#",), 0)
    except _TooLarge:
        return schema
    if inliner.has_references_left:
        inlined |= {keyword: schema[keyword] for keyword in _DEFINITIONS if keyword in schema}
    return inlined


class _Inliner:
    """Inlines the references of one schema, within a limit on how much it grows."""

    def __init__(self, root: Schema) -> None:
        self.has_references_left = False
        self._root = root
        self._characters_left = _MAX_GROWTH * len(json.dumps(root))

    def inline(self, schema: Any, open_references: tuple[str, ...], depth: int) -> Any:
        """Return a copy with references inlined. `open_references` are being inlined already."""
        if depth > _MAX_DEPTH:
            raise _TooLarge
        if isinstance(schema, list):
            return [self.inline(part, open_references, depth + 1) for part in schema]
        if not isinstance(schema, Mapping):
            return schema
        inlined = dict(schema)
        for keyword, value in schema.items():
            if keyword in SCHEMA_MAPS and isinstance(value, Mapping):
                inlined[keyword] = {
                    name: self.inline(field, open_references, depth + 1)
                    for name, field in value.items()
                }
            elif keyword in SCHEMA_LISTS:
                inlined[keyword] = self.inline(value, open_references, depth + 1)
        if "$ref" in inlined:
            inlined = self._follow(inlined, open_references, depth)
        return _without_wrapper(inlined)

    def _follow(
        self, schema: dict[str, Any], open_references: tuple[str, ...], depth: int
    ) -> dict[str, Any]:
        """Replace a schema's `$ref` by its target, unless it is recursive or has no target."""
        reference = schema["$ref"]
        target = resolve(reference, self._root)
        if reference in open_references or not isinstance(target, Mapping):
            self.has_references_left = True
            return schema
        self._characters_left -= len(json.dumps(target))
        if self._characters_left < 0:
            raise _TooLarge
        target = self.inline(target, (*open_references, reference), depth + 1)
        siblings = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
        return _merged(siblings, target) or {"allOf": [siblings, target]}


def _without_wrapper(schema: dict[str, Any]) -> dict[str, Any]:
    """Unwrap an `allOf`, `anyOf` or `oneOf` that holds one schema, or one and null."""
    for keyword in ("allOf", "anyOf", "oneOf"):
        parts = schema.get(keyword)
        if not isinstance(parts, list):
            continue
        not_null = [part for part in parts if part != {"type": "null"}]
        if len(not_null) == 1 and isinstance(not_null[0], Mapping):
            outer = {key: value for key, value in schema.items() if key != keyword}
            if len(parts) > 1:
                outer["nullable"] = True
            schema = _merged(outer, not_null[0]) or schema
    return schema


def _merged(outer: Schema, inner: Schema) -> dict[str, Any] | None:
    """Combine two schemas and keep both descriptions. Return None if a keyword conflicts."""
    if any(outer[key] != inner[key] for key in outer.keys() & inner.keys() - _ANNOTATIONS):
        return None
    merged = {**inner, **outer}
    descriptions = [str(part["description"]) for part in (outer, inner) if part.get("description")]
    if descriptions:
        merged["description"] = " ".join(dict.fromkeys(descriptions))
    return merged
