"""Parsing a body in bounded memory. Null means unset, and an unknown field is ignored."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import from_json

from launcher.planning.memory_estimate import default_max_body
from launcher.text.prompt import PromptTooLong
from server.api.common.errors import ApiError, invalid, unsupported
from server.api.common.validation_errors import explain

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
# By a field's name: what it asks for, and the values that ask for nothing (or tests of one).
Refusals = dict[str, tuple[str, list[Any]]]

# An open string runs to the end, or each of its escaped quotes would start a new search.
_STRING_OR_IDS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|\[[-\d,\s]{64,}+\]', re.DOTALL)
_FOUR_BYTE_CHARACTER = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")
_TWO_BYTE_CHARACTER = re.compile(rb"[\xc4-\xef]|\\u(?!00)")
_SPACES = bytes.maketrans(b"\t\n\r", b"   ")
_IDS = TypeAdapter(Many[int])


class BodyLimits(NamedTuple):
    context: int
    body_bytes: int


class RequestModel(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    refused: ClassVar[Refusals] = {}  # fields that would change the answer, and that we lack
    ids_field: ClassVar[str] = ""  # the field that may hold long lists of token ids

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, (what, harmless) in cls.refused.items():
            if data.get(name) is not None and not _is_among(data[name], harmless):
                raise unsupported(what, name)
        return {key: value for key, value in data.items() if value is not None}


class OpenObject(RequestModel):
    """An object that keeps the fields that it does not declare."""

    model_config = ConfigDict(extra="allow")

    def as_json(self) -> dict[str, Any]:
        """Return the fields that the client sent, without copying their values."""
        return {name: value for name, value in self if name in self.model_fields_set}


class PackedIds(RequestModel):
    """A long list of token ids, left as its text: as objects it would be ten times the size."""

    packed_ids: str


TokenIds = Many[int] | PackedIds
AnyObject = TypeVar("AnyObject", bound=RequestModel)


def unpack(ids: TokenIds, limit: int) -> Sequence[int]:
    if isinstance(ids, list):
        return ids
    if (length := ids.packed_ids.count(",") + 1) > limit:
        raise PromptTooLong(length, limit)
    try:
        return _IDS.validate_json(ids.packed_ids, strict=True)
    except ValidationError:
        raise invalid("The body is not valid JSON: a list of token ids is malformed.") from None


def parse(kind: type[AnyObject], data: bytes, limits: BodyLimits) -> AnyObject:
    _refuse_wide_text(data, limits)
    data = _bounded(data, limits.context, kind.ids_field)
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise invalid(f"The body is not valid JSON in UTF-8: {error}.") from None
    return validate(kind, value)


def validate(kind: type[AnyObject], value: object, where: tuple[str | int, ...] = ()) -> AnyObject:
    """Check a value against its model. `where` is its path in the body, for the error."""
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise explain(error, where) from None


def _is_among(value: object, harmless: list[Any]) -> bool:
    return any(rule(value) if callable(rule) else value == rule for rule in harmless)


def _refuse_wide_text(data: bytes, limits: BodyLimits) -> None:
    """Python gives each character of a text the size of its widest."""
    most = max(limits.body_bytes, default_max_body(limits.context))
    escapes = data.count(rb"\u") - data.count(rb"\\u")
    characters = len(data) - 5 * escapes
    for width, pattern in ((4, _FOUR_BYTE_CHARACTER), (2, _TWO_BYTE_CHARACTER)):
        if width * characters > most and pattern.search(data):
            raise _too_much(f"{len(data)} bytes of wide characters", limits.context)


def _bounded(data: bytes, context: int, ids_field: str) -> bytes:
    """Count the values, and pack the lists of token ids under the body's key `ids_field`.

    A few megabytes of `[[],[],...]` would take a hundred as objects.
    """
    ids_key = f'"{ids_field}"'.encode()
    packed = bytearray()
    marks = objects = depth = counted = copied = 0
    in_ids_field = False

    def count(end: int) -> None:
        nonlocal marks, objects
        marks += 1 + data.count(b",", counted, end) + data.count(b"[", counted, end)
        objects += data.count(b"{", counted, end)
        if marks > 6 * context + 75_000 or objects > context // 2 + 5_000:
            raise _too_much("so many commas and brackets", context)

    for match in _STRING_OR_IDS.finditer(data):
        start, end = match.span()
        is_list = data[start] == ord("[")
        count(end if is_list and not in_ids_field else start)
        if is_list and in_ids_field:
            packed += data[copied:start] + b'{"packed_ids":"%s"}' % match[0].translate(_SPACES)
            copied = end
        if ids_field:
            depth += sum(data.count(bracket, counted, start) for bracket in b"[{")
            depth -= sum(data.count(bracket, counted, start) for bracket in b"]}")
            if not is_list:
                in_ids_field = depth == 1 and data.startswith(ids_key, start)
        counted = end
    count(len(data))
    return bytes(packed + data[copied:]) if packed else data


def _too_much(what: str, context: int) -> ApiError:
    message = (
        f"prompt is too long: a body with {what} is far beyond what fits. This server's maximum "
        f"context length is {context} tokens. Send less."
    )
    return ApiError(400, "context_length_exceeded", message)
