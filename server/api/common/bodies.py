"""Parsing a request body in bounded memory. Null means unset, and an unknown field is ignored."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import from_json

from launcher.planning.memory_estimate import default_max_body
from launcher.text.prompt import PromptTooLong
from server.api.common.errors import ApiError, invalid, unsupported
from server.api.common.validation_errors import explain

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # a list whose validation stops at the first error
# Maps an unsupported field to its description for the error, and to the values that have no effect
# and so are accepted. Such a value may also be a predicate.
Refusals = dict[str, tuple[str, list[Any]]]

# An unterminated string matches to the end. Otherwise each of its escaped quotes would start a new
# search.
_STRING_OR_IDS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|\[[-\d,\s]{64,}+\]', re.DOTALL)
_FOUR_BYTE_CHARACTER = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")
_TWO_BYTE_CHARACTER = re.compile(rb"[\xc4-\xef]|\\u(?!00)")
_MAX_MEASURED_STRINGS = 2**15  # any further strings count as one, which bounds the time
_SPACES = bytes.maketrans(b"\t\n\r", b"   ")
_IDS = TypeAdapter(Many[int])


class BodyLimits(NamedTuple):
    context: int
    body_bytes: int


class RequestModel(BaseModel):
    """The base class of every object in a request body."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    refused: ClassVar[Refusals] = {}  # unsupported fields that would change the output
    ids_field: ClassVar[str] = ""  # the field that may hold long lists of token ids

    @model_validator(mode="before")
    @classmethod
    def _screen_fields(cls, data: Any) -> Any:
        """Refuse unsupported fields that would have an effect, and drop fields that are null."""
        if not isinstance(data, dict):
            return data
        for name, (what, harmless) in cls.refused.items():
            if data.get(name) is not None and not _is_among(data[name], harmless):
                raise unsupported(what, name)
        return {key: value for key, value in data.items() if value is not None}


class RoutedBody(RequestModel):
    """A request's whole body, which may name a model."""

    model: str = ""

    def contents(self) -> list[object]:
        """Return the content of each message, in which there may be images."""
        return []


class OpenObject(RequestModel):
    """An object that keeps the fields that it does not declare."""

    model_config = ConfigDict(extra="allow")

    def as_json(self) -> dict[str, Any]:
        """Return the fields that the client sent, without copying their values."""
        return {name: value for name, value in self if name in self.model_fields_set}


class PackedIds(RequestModel):
    """A long list of token ids, kept as text. As Python objects it would be ten times the size."""

    packed_ids: str


TokenIds = Many[int] | PackedIds
AnyObject = TypeVar("AnyObject", bound=RequestModel)


def unpack(ids: TokenIds, limit: int) -> Sequence[int]:
    """Return token ids as integers. Raise PromptTooLong if a packed list has over `limit`."""
    if isinstance(ids, list):
        return ids
    length = ids.packed_ids.count(",") + 1
    if length > limit:
        raise PromptTooLong(length, limit)
    try:
        return _IDS.validate_json(ids.packed_ids, strict=True)
    except ValidationError:
        raise invalid("The body is not valid JSON: a list of token ids is malformed.") from None


def parse(model_type: type[AnyObject], data: bytes, limits: BodyLimits) -> AnyObject:
    """Parse and validate a body, or raise ApiError. Refuse one that would take too much memory."""
    _refuse_wide_text(data, limits)
    data = _check_and_pack(data, limits.context, model_type.ids_field)
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise invalid(f"The body is not valid JSON in UTF-8: {error}.") from None
    return validate(model_type, value)


def validate(
    model_type: type[AnyObject], value: object, where: tuple[str | int, ...] = ()
) -> AnyObject:
    """Check a value against its model. `where` is its path in the body, for the error."""
    try:
        return model_type.model_validate(value)
    except ValidationError as error:
        raise explain(error, where) from None


def _is_among(value: object, harmless: list[Any]) -> bool:
    return any(rule(value) if callable(rule) else value == rule for rule in harmless)


def _refuse_wide_text(data: bytes, limits: BodyLimits) -> None:
    """Refuse a body whose strings could take too much memory once decoded.

    Python stores every character of a string at the size of the widest: up to four bytes. Each
    string has its own width, so one emoji does not count against a request's other texts.
    """
    max_bytes = max(limits.body_bytes, default_max_body(limits.context))
    if 4 * len(data) <= max_bytes or _decoded_bytes(data) <= max_bytes:
        return
    strings = islice(_STRING_OR_IDS.finditer(data), _MAX_MEASURED_STRINGS)
    num_bytes = 0
    end = 0
    for match in strings:
        num_bytes += _decoded_bytes(match[0])
        end = match.end()
    if num_bytes + _decoded_bytes(data[end:]) > max_bytes:
        raise _too_much(f"{len(data)} bytes of wide characters", limits.context)


def _decoded_bytes(data: bytes) -> int:
    """Return the most memory that JSON text can take as one Python string."""
    escapes = data.count(rb"\u") - data.count(rb"\\u")
    characters = len(data) - 5 * escapes
    if _FOUR_BYTE_CHARACTER.search(data):
        return 4 * characters
    return 2 * characters if _TWO_BYTE_CHARACTER.search(data) else characters


def _check_and_pack(data: bytes, max_model_len: int, ids_field: str) -> bytes:
    """Refuse a body with too many values, and pack the token-id lists under the key `ids_field`.

    A few megabytes of `[[],[],...]` would take a hundred as Python objects.
    """
    ids_key = f'"{ids_field}"'.encode()
    packed = bytearray()
    num_values = 0
    num_objects = 0
    depth = 0
    counted_to = 0
    copied_to = 0
    in_ids_field = False

    def count(end: int) -> None:
        nonlocal num_values, num_objects
        num_values += 1 + data.count(b",", counted_to, end) + data.count(b"[", counted_to, end)
        num_objects += data.count(b"{", counted_to, end)
        if num_values > 6 * max_model_len + 75_000 or num_objects > max_model_len // 2 + 5_000:
            raise _too_much("so many commas and brackets", max_model_len)

    for match in _STRING_OR_IDS.finditer(data):
        start, end = match.span()
        is_list = data[start] == ord("[")
        count(end if is_list and not in_ids_field else start)
        if is_list and in_ids_field:
            packed += data[copied_to:start] + b'{"packed_ids":"%s"}' % match[0].translate(_SPACES)
            copied_to = end
        if ids_field:
            depth += sum(data.count(bracket, counted_to, start) for bracket in b"[{")
            depth -= sum(data.count(bracket, counted_to, start) for bracket in b"]}")
            if not is_list:
                in_ids_field = depth == 1 and data.startswith(ids_key, start)
        counted_to = end
    count(len(data))
    return bytes(packed + data[copied_to:]) if packed else data


def _too_much(what: str, max_model_len: int) -> ApiError:
    message = (
        f"prompt is too long: a body with {what} is far beyond what fits. This server's maximum "
        f"context length is {max_model_len} tokens. Send less."
    )
    return ApiError(400, "context_length_exceeded", message)
