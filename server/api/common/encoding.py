"""Encoding responses as JSON. Values that grow with the output wait in spools, already encoded."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from starlette.responses import Response

from server.http.request_memory import PIECE_BYTES, Spool

Json = dict[str, Any]

_PLACEHOLDER = secrets.token_hex(16)  # it is never sent, so no text can hold it


@dataclass(frozen=True)
class Raw:
    """A value that is kept as encoded JSON, which is many times smaller than its Python objects."""

    data: bytes

    @classmethod
    def of(cls, value: object) -> "Raw":
        return cls(json.dumps(value).encode())

    def pieces(self) -> Iterator[bytes]:
        for start in range(0, len(self.data), PIECE_BYTES):
            yield self.data[start : start + PIECE_BYTES]


class GrowingJson(Spool):
    """A JSON value whose encoded text arrives in pieces."""

    def add(self, text: str) -> None:
        self.write(text.encode(errors="replace"))


class GrowingText(Spool):
    """A JSON string whose text arrives in pieces."""

    def add(self, text: str) -> None:
        self.write(json.dumps(text)[1:-1].encode())

    def pieces(self) -> Iterator[bytes]:
        yield b'"'
        yield from super().pieces()
        yield b'"'


class GrowingList(Spool):
    """A JSON array whose items arrive one by one."""

    def add(self, item: object) -> None:
        self.write(b"," if self.size else b"")
        for piece in pieces(item):
            self.write(piece)

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        yield from super().pieces()
        yield b"]"


def pieces(value: object) -> Iterator[bytes]:
    """Yield the JSON of a value that may contain Raw values and spools, piece by piece."""
    encoded_values: list[Raw | Spool] = []

    def placeholder(encoded: Raw | Spool) -> str:
        encoded_values.append(encoded)
        return _PLACEHOLDER

    parts = json.dumps(value, default=placeholder).split(f'"{_PLACEHOLDER}"')
    for part, encoded in zip_longest(parts, encoded_values):
        yield part.encode()
        if encoded:
            yield from encoded.pieces()


def event(body: Json, name: str | None = None) -> Iterator[bytes]:
    """Encode one server-sent event."""
    yield f"event: {name}\ndata: ".encode() if name else b"data: "
    yield from pieces(body)
    yield b"\n\n"


def json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
