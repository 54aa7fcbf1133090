"""The temporary file in which one request's encoded pictures wait to be decoded."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from launcher.hardware.temporary_folder import temporary_folder
from launcher.settings.sizes import KIB
from server.http.request_memory import PIECE_BYTES, disk_errors

_READ_BYTES = 256 * KIB
_LONGEST_ESCAPE = len(r"\u002b")
# It is random, so that a client cannot name a part of the file itself.
_REFERENCE_START = f"[encoded data {secrets.token_hex(8)} at "
_REFERENCE = re.compile(rf"{re.escape(_REFERENCE_START)}(\d+):(\d+)\]")


class Payload(NamedTuple):
    """A part of the file."""

    start: int
    end: int

    @property
    def reference(self) -> bytes:
        """The text that stands for the payload in the body."""
        return f"{_REFERENCE_START}{self.start}:{self.end}]".encode()

    @classmethod
    def from_reference(cls, text: str) -> "Payload | None":
        match = _REFERENCE.fullmatch(text)
        return cls(int(match[1]), int(match[2])) if match else None


class PayloadFile:
    """Bytes that are appended and read back, by one thread at a time. It opens with the first."""

    def __init__(self) -> None:
        self.size = 0
        self._file: IO[bytes] | None = None
        self._is_at_end = True

    def append(self, data: bytes) -> Payload:
        with disk_errors():
            if not self._file:
                self._file = TemporaryFile(buffering=PIECE_BYTES, dir=temporary_folder())  # noqa: SIM115
            if not self._is_at_end:
                self._file.seek(self.size)
                self._is_at_end = True
            self._file.write(data)
        self.size += len(data)
        return Payload(self.size - len(data), self.size)

    def read(self, start: int, end: int) -> bytes:
        if not self._file:
            return b""
        self._is_at_end = False
        with disk_errors():
            self._file.seek(start)
            return self._file.read(end - start)

    def pieces(self, payload: Payload) -> Iterator[bytes]:
        for start in range(payload.start, payload.end, _READ_BYTES):
            yield self.read(start, min(start + _READ_BYTES, payload.end))

    def text_pieces(self, payload: Payload) -> Iterator[bytes]:
        """Yield a payload that is the inside of a JSON string, with its escapes undone."""
        rest = b""
        for piece in self.pieces(payload):
            text = rest + piece
            cut = text.rfind(b"\\", -_LONGEST_ESCAPE)
            rest = text[cut:] if cut >= 0 else b""
            yield _unescaped(text[: len(text) - len(rest)])
        yield _unescaped(rest)

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # it flushes what nobody will read
                self._file.close()


def _unescaped(text: bytes) -> bytes:
    """Undo JSON's escapes. A bad one stays as it is, and is then no base64."""
    with suppress(ValueError):
        return json.loads(b'"%s"' % text).encode() if b"\\" in text else text
    return text
