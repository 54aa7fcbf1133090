"""Samples of every shape that the official SDKs' request types allow, made from those types."""

import base64
import types
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

PAYLOAD = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4).decode()
WORDS = "Words of a sample"
_URL_FIELDS = {"image_url", "audio_url", "file_data"}
_MAX_DEPTH = 6


@cache
def fields(kind):
    return get_type_hints(kind, include_extras=True)


def samples(kind, depth=0):
    """Return values of this type in which each branch of each union occurs at least once."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin in (Annotated, Required, NotRequired):
        return samples(arguments[0], depth)
    if origin is Literal:
        return list(arguments[:4])
    if origin in (Union, types.UnionType):
        return [value for branch in arguments for value in samples(branch, depth)]
    if origin in (dict, Mapping) or kind is object:
        return [{}]
    if is_typeddict(kind):
        return _objects(kind, depth)
    if origin and arguments and arguments[0] is not bytes:
        return [[element] for element in samples(arguments[0], depth)] or [[]]
    return {str: [WORDS], int: [1], float: [0.5], bool: [False], type(None): [None]}.get(kind, [])


def _objects(kind, depth):
    """Return one object with only the required fields, and full ones that vary every field."""
    choices = {
        name: samples(hint, depth + 1)
        for name, hint in fields(kind).items()
        if depth < _MAX_DEPTH or get_origin(hint) is Required
    }
    required = [name for name, hint in fields(kind).items() if get_origin(hint) is Required]
    objects = [{name: choices[name][0] for name in required}]
    for index in range(max(map(len, choices.values()), default=0)):
        objects.append({name: values[index % len(values)] for name, values in choices.items()})
    return [_with_payloads(value) for value in objects]


def _with_payloads(value):
    for name, field in value.items():
        is_base64 = name == "data" and (value.get("type") == "base64" or "format" in value)
        is_image = name == "result" and value.get("type") == "image_generation_call"
        if field != WORDS or value.get("type") == "image_result":
            continue
        if is_base64 or is_image or name.startswith("encrypted_"):
            value[name] = PAYLOAD
        elif name in _URL_FIELDS:
            value[name] = f"data:image/png;base64,{PAYLOAD}"
    return value
