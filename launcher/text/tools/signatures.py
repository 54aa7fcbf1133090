"""The JSON types that a tool's schema allows for each argument.

Formats that write `7` for both the number and the string need them to read a call.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any
from urllib.parse import unquote

from launcher.text.conversation import Schema, Tool

Types = frozenset[str]
Signature = Mapping[str, Types]

ANY_TYPE: Types = frozenset({"string", "number", "boolean", "null", "array", "object"})
OTHER_KEYS = ""  # a signature's entry for the arguments that it does not name

_NAMES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_MAX_VISITS = 64  # references may loop, or fan out


def signature(parameters: Schema | None) -> Signature:
    found: dict[str, Types] = {}
    for part in _parts(parameters, parameters):
        named = part.get("properties")
        named = dict(named) if isinstance(named, dict) else {}
        if isinstance(others := part.get("additionalProperties"), dict):
            named[OTHER_KEYS] = others
        for key, schema in named.items():
            found[key] = found.get(key, frozenset()) | types_of(schema, parameters)
    return found


def pack_signatures(tools: Sequence[Tool]) -> str:
    """As text, since a request keeps them while it waits."""
    packed = {
        tool.name: {key: " ".join(sorted(t)) for key, t in signature(tool.parameters).items()}
        for tool in tools
    }
    return json.dumps(packed, separators=(",", ":"))


def unpack_signatures(packed: str) -> dict[str, Signature]:
    tools = json.loads(packed).items()
    return {name: {key: _shared(types) for key, types in own.items()} for name, own in tools}


def types_of(schema: Any, root: Any) -> Types:
    return _types(schema, root, iter(range(_MAX_VISITS)))


def type_of(value: object) -> str:
    return _NAMES.get(type(value), "number")


def resolve(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in unquote(reference).split("/")[1:]:
        steps = {str(at): item for at, item in enumerate(root)} if isinstance(root, list) else root
        key = step.replace("~1", "/").replace("~0", "~")
        root = steps.get(key) if isinstance(steps, dict) else None
    return root


def _types(schema: Any, root: Any, visits: Iterator[int]) -> Types:
    if not isinstance(schema, dict) or next(visits, None) is None:
        return ANY_TYPE
    types = ANY_TYPE
    if declared := schema.get("type"):
        names = map(str, declared if isinstance(declared, list) else [declared])
        types &= {"number" if name == "integer" else name for name in names}
    if values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
        types &= set(map(type_of, values))
    if choices := _listed(schema, "anyOf") + _listed(schema, "oneOf"):
        types &= {name for choice in choices for name in _types(choice, root, visits)}
    for part in [*_listed(schema, "allOf"), resolve(schema.get("$ref"), root)]:
        types &= _types(part, root, visits)
    return (types or ANY_TYPE) | ({"null"} if schema.get("nullable") is True else set())


def _parts(schema: Any, root: Any) -> list[Schema]:
    """The schema, and those that it is combined from."""
    parts: list[Schema] = [schema] if isinstance(schema, dict) else []
    for part in parts:
        inner = [each for key in ("allOf", "anyOf", "oneOf") for each in _listed(part, key)]
        inner.append(resolve(part.get("$ref"), root))
        parts += [each for each in inner if isinstance(each, dict)][: _MAX_VISITS - len(parts)]
    return parts


def _listed(schema: Schema, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


@cache
def _shared(names: str) -> Types:
    return frozenset(names.split())
