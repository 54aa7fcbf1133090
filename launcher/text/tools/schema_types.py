"""The JSON types that the parts of a client's schema allow."""

from typing import Any
from urllib.parse import unquote

from launcher.text.conversation import Schema

Types = frozenset[str]

ANY_TYPE: Types = frozenset({"string", "number", "boolean", "null", "array", "object"})

_NAMES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


class SchemaTypes:
    """Finds types within one schema, in time linear in its size.

    References may loop, fan out or form long chains, so each part is visited once and no call
    recurses. A part that is reached again while it is being visited allows any type.
    """

    def __init__(self, root: Any) -> None:
        self._root = root
        self._types_by_id: dict[int, Types] = {}

    def of(self, schema: Any) -> Types:
        """Return the types of `schema`, which must be the root or an object within it."""
        stack = [(schema, False)]
        while stack:
            part, inner_parts_done = stack.pop()
            if inner_parts_done:
                self._types_by_id[id(part)] = self._combine(part)
            elif isinstance(part, dict) and id(part) not in self._types_by_id:
                self._types_by_id[id(part)] = ANY_TYPE
                stack.append((part, True))
                stack += [(inner, False) for inner in self.parts(part)]
        return self._known(schema)

    def parts(self, schema: Schema) -> list[Schema]:
        """List the schemas that `schema` is directly combined from."""
        parts = [part for key in ("allOf", "anyOf", "oneOf") for part in _listed(schema, key)]
        parts.append(resolve(schema.get("$ref"), self._root))
        return [part for part in parts if isinstance(part, dict)]

    def _known(self, schema: Any) -> Types:
        return self._types_by_id.get(id(schema), ANY_TYPE)

    def _combine(self, schema: Schema) -> Types:
        """Return the types that all of a schema's keywords allow, once its parts' are known."""
        types = ANY_TYPE
        if declared := schema.get("type"):
            names = declared if isinstance(declared, list) else [declared]
            types &= {
                "number" if name == "integer" else name for name in names if type(name) is str
            }
        values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        if values:
            types &= set(map(type_of, values))
        if choices := _listed(schema, "anyOf") + _listed(schema, "oneOf"):
            types &= {name for choice in choices for name in self._known(choice)}
        for part in [*_listed(schema, "allOf"), resolve(schema.get("$ref"), self._root)]:
            types &= self._known(part)
        return (types or ANY_TYPE) | ({"null"} if schema.get("nullable") is True else set())


def type_of(value: object) -> str:
    """Return the JSON type of a parsed value. Integers count as "number"."""
    return _NAMES.get(type(value), "number")


def resolve(reference: Any, root: Any) -> Any:
    """Return what a `$ref` within the same document points to, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and len(step) < 10:
            target = target[int(step)] if int(step) < len(target) else None
        else:
            return None
    return target


def _listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
