"""The JSON types that a tool's schema allows for each argument, and for the values inside one.

Formats that write `7` for both the number and the string need them to read a call.
"""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from launcher.text.conversation import Schema, Tool
from launcher.text.tools.schema_types import ANY_TYPE, SchemaTypes, Types

# One part of a schema: its "types", and the indexes of the nodes for its "properties",
# "additionalProperties", "items" and "parts", where it has any.
Node = dict[str, Any]

_MAX_PARTS = 1024  # the most nodes that are searched for one property


class Signature:
    """The types of a value that fits any of the nodes at `indexes`. With none, any type fits."""

    def __init__(self, nodes: Sequence[Node], indexes: Iterable[int]) -> None:
        self._nodes = nodes
        self._indexes = list(dict.fromkeys(indexes))

    @cached_property
    def types(self) -> Types:
        names = (name for index in self._indexes for name in self._nodes[index]["types"].split())
        return frozenset(names) or ANY_TYPE

    @property
    def keys(self) -> list[str]:
        """The names of the properties that the schema declares."""
        return list(
            dict.fromkeys(key for node in self._parts for key in node.get("properties", ()))
        )

    def declares(self, key: str) -> bool:
        return any(key in node.get("properties", ()) for node in self._parts)

    def member(self, key: str) -> "Signature":
        """Return the signature of an object's value for `key`."""
        named = [
            node["properties"][key] for node in self._parts if key in node.get("properties", ())
        ]
        return Signature(self._nodes, named) if named else self._inner("additionalProperties")

    @cached_property
    def item(self) -> "Signature":
        """The signature of an array's items."""
        return self._inner("items")

    def _inner(self, keyword: str) -> "Signature":
        return Signature(self._nodes, [node[keyword] for node in self._parts if keyword in node])

    @cached_property
    def _parts(self) -> list[Node]:
        """The value's nodes, and the nodes that they combine through `anyOf`, `$ref` and so on."""
        indexes = self._indexes[:_MAX_PARTS]
        seen = set(indexes)
        for index in indexes:
            for part in islice(self._nodes[index].get("parts", ()), _MAX_PARTS - len(indexes)):
                if part not in seen:
                    seen.add(part)
                    indexes.append(part)
        return [self._nodes[index] for index in indexes]


ANY_VALUE = Signature([], [])


def signature(parameters: Schema | None) -> Signature:
    """Return the signature of a tool's arguments."""
    return Signature(_to_nodes(parameters), [0])


def pack_signatures(tools: Sequence[Tool]) -> str:
    """Serialize the tools' signatures as JSON, which is small to keep while a request waits."""
    packed = {tool.name: _to_nodes(tool.parameters) for tool in tools}
    return json.dumps(packed, separators=(",", ":"))


def unpack_signatures(packed: str) -> dict[str, Signature]:
    return {name: Signature(nodes, [0]) for name, nodes in json.loads(packed).items()}


def _to_nodes(root: Schema | None) -> list[Node]:
    """Flatten a schema to a graph of its types, root first. Leaves of equal types share a node."""
    schema_types = SchemaTypes(root)
    nodes: list[Node] = []
    indexes: dict[int | Types, int] = {}
    unlinked: list[tuple[Schema, Node]] = []

    def index_of(schema: Any) -> int:
        """Return the index of a schema's node, adding the node if it is new."""
        types = schema_types.of(schema)
        is_scalar = types.isdisjoint(("object", "array")) and schema is not root
        is_leaf = is_scalar or not isinstance(schema, dict)
        key = types if is_leaf else id(schema)
        if key not in indexes:
            indexes[key] = len(nodes)
            nodes.append({"types": " ".join(sorted(types))})
            if not is_leaf:
                unlinked.append((schema, nodes[-1]))
        return indexes[key]

    index_of(root)
    while unlinked:
        schema, node = unlinked.pop()
        if isinstance(properties := schema.get("properties"), dict):
            node["properties"] = {key: index_of(value) for key, value in properties.items()}
        for keyword in ("additionalProperties", "items"):
            if isinstance(schema.get(keyword), dict):
                node[keyword] = index_of(schema[keyword])
        if parts := schema_types.parts(schema):
            node["parts"] = list(dict.fromkeys(map(index_of, parts)))
    return nodes
