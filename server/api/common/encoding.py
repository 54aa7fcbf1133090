"""JSON on the wire. Values that grow with an answer wait in spools, already encoded."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from starlette.responses import Response

from server.http.request_memory import PIECE_BYTES, Spool

Json = dict[str, Any]

_STAND_IN = secrets.token_hex(16)  # it is never sent, so no text can hold it


@dataclass(frozen=True)
class Raw:
    """A value that is kept as its JSON, which is many times smaller than its objects."""

    data: bytes

    @classmethod
    def of(cls, value: object) -> "Raw":
        return cls(json.dumps(value).encode())

    def pieces(self) -> Iterator[bytes]:
        for start in range(0, len(self.data), PIECE_BYTES):
            yield self.data[start : start + PIECE_BYTES]


class GrowingJson(Spool):
    """A value whose own JSON arrives in pieces."""

    def add(self, text: str) -> None:
        self.write(text.encode(errors="replace"))


class GrowingText(Spool):
    def add(self, text: str) -> None:
        self.write(json.dumps(text)[1:-1].encode())

    def pieces(self) -> Iterator[bytes]:
        yield b'"'
        yield from super().pieces()
        yield b'"'


class GrowingList(Spool):
    def add(self, item: object) -> None:
        self.write(b"," if self.size else b"")
        for piece in pieces(item):
            self.write(piece)

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        yield from super().pieces()
        yield b"]"


def pieces(value: object) -> Iterator[bytes]:
    """The JSON of a value that may hold the classes above."""
    held: list[Raw | Spool] = []

    def stand_in(each: Raw | Spool) -> str:
        held.append(each)
        return _STAND_IN

    parts = json.dumps(value, default=stand_in).split(f'"{_STAND_IN}"')
    for part, each in zip_longest(parts, held):
        yield part.encode()
        yield from each.pieces() if each else ()


def event(body: Json, name: str | None = None) -> Iterator[bytes]:
    yield f"event: {name}\ndata: ".encode() if name else b"data: "
    yield from pieces(body)
    yield b"\n\n"


def json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
