"""Parsing a body in bounded memory. Null means unset, and an unknown field is ignored."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import from_json

from launcher.planning.fit import default_max_body
from launcher.text.prompt import PromptTooLong
from server.api.errors import ApiError, invalid, unsupported

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
# By a field's name: what it asks for, and the values that ask for nothing.
Refusals = dict[str, tuple[str, list[Any]]]

# An open string runs to the end, or each of its escaped quotes would start a new search.
_STRING_OR_IDS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|\[[-\d,\s]{64,}+\]', re.DOTALL)
_FOUR_BYTE_CHARACTER = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")
_TWO_BYTE_CHARACTER = re.compile(rb"[\xc4-\xef]|\\u(?!00)")
_SPACES = bytes.maketrans(b"\t\n\r", b"   ")
_IDS = TypeAdapter(Many[int])


class Limits(NamedTuple):
    context: int
    body_bytes: int


class Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    refused: ClassVar[Refusals] = {}  # fields that would change the answer, and that we lack
    holds_ids: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, (what, harmless) in cls.refused.items():
            if data.get(name) not in (None, *harmless):
                raise unsupported(what, name)
        return {key: value for key, value in data.items() if value is not None}


class PackedIds(Object):
    """A long list of token ids, left as its text: as objects it would be ten times the size."""

    packed_ids: str


TokenIds = Many[int] | PackedIds
AnyObject = TypeVar("AnyObject", bound=Object)


def unpack(ids: TokenIds, limit: int) -> Sequence[int]:
    if isinstance(ids, list):
        return ids
    if (length := ids.packed_ids.count(",") + 1) > limit:
        raise PromptTooLong(length, limit)
    try:
        return _IDS.validate_json(ids.packed_ids, strict=True)
    except ValidationError:
        raise invalid("The body is not valid JSON: a list of token ids is malformed.") from None


def parse(kind: type[AnyObject], data: bytes, limits: Limits) -> AnyObject:
    _refuse_wide_text(data, limits)
    data = _bounded(data, limits.context, kind.holds_ids)
    try:
        return kind.model_validate(from_json(data, allow_inf_nan=False, cache_strings="keys"))
    except ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)
        fault = max(faults, key=lambda each: len(each["loc"]))  # the union branch that got furthest
        path = [str(part)[:40] for part in fault["loc"] if re.fullmatch("[a-z0-9_]+", str(part))]
        where = ".".join(part for part in path if part not in ("str", "int")) or "The body"
        raise invalid(f"{where}: {fault['msg']}.", path[0] if path else None) from None
    except ValueError as error:
        raise invalid(f"The body is not valid JSON in UTF-8: {error}.") from None


def _refuse_wide_text(data: bytes, limits: Limits) -> None:
    """Python gives each character of a text the size of its widest."""
    most = max(limits.body_bytes, default_max_body(limits.context))
    escapes = data.count(rb"\u") - data.count(rb"\\u")
    characters = len(data) - 5 * escapes
    for width, pattern in ((4, _FOUR_BYTE_CHARACTER), (2, _TWO_BYTE_CHARACTER)):
        if width * characters > most and pattern.search(data):
            raise _too_much(f"{len(data)} bytes of wide characters", limits.context)


def _bounded(data: bytes, context: int, pack: bool) -> bytes:
    """A few megabytes of `[[],[],...]` would take a hundred as objects, so count values first."""
    packed, marks, objects, at, copied = bytearray(), 0, 0, 0, 0

    def count(end: int) -> None:
        nonlocal marks, objects
        marks += 1 + data.count(b",", at, end) + data.count(b"[", at, end)
        objects += data.count(b"{", at, end)
        if marks > 6 * context + 75_000 or objects > context // 2 + 5_000:
            raise _too_much("so many commas and brackets", context)

    for match in _STRING_OR_IDS.finditer(data):
        start, end = match.span()
        is_ids = data[start] == ord("[")
        count(end if is_ids and not pack else start)
        if is_ids and pack:
            packed += data[copied:start] + b'{"packed_ids":"%s"}' % match[0].translate(_SPACES)
            copied = end
        at = end
    count(len(data))
    return bytes(packed + data[copied:]) if packed else data


def _too_much(what: str, context: int) -> ApiError:
    message = (
        f"prompt is too long: a body with {what} is far beyond what fits. This server's maximum "
        f"context length is {context} tokens. Send less."
    )
    return ApiError(400, "context_length_exceeded", message)
