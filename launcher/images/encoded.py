"""A picture's file as a request carries it: in base64, with or without a data URL's header."""

import base64
import binascii
import io
from collections.abc import Iterable
from itertools import chain

from launcher.errors import LaunchError
from launcher.memory.image_decoding import DecodeLimits
from launcher.settings.sizes import format_size

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PADDING = b" \t\r\n="


class BadImage(LaunchError):
    """A picture cannot be used. `cause` is a sentence about "it", with the fix."""

    exit_status = 2

    def __init__(self, cause: str, name: str = "image") -> None:
        super().__init__(f"Could not process {name}: {cause}")
        self.cause = cause


def check_file_size(size_bytes: int, limits: DecodeLimits) -> None:
    if size_bytes > limits.file_bytes:
        raise BadImage(
            f"its file is over {format_size(limits.file_bytes)}, a quarter of "
            "media.decode_memory. Scale it down, or raise that setting."
        )


def data_url(file: bytes) -> str:
    """Return a file as a data URL. Readers go by its content, so the media type says nothing."""
    return f"data:application/octet-stream;base64,{base64.b64encode(file).decode()}"


def decode_base64(pieces: Iterable[bytes]) -> bytes:
    """Decode a text that comes in pieces, the first of which has any data URL's whole header.

    The text may be wrapped in lines, lack its padding, or use the URL-safe alphabet.
    """
    pieces = iter(pieces)
    first = next(pieces, b"")
    if first[:5].lower() == b"data:":
        header, _, first = first.partition(b",")
        if b"base64" not in header.lower():
            raise BadImage("its data URL is not in base64. Use data:image/png;base64,...")
    file = io.BytesIO()
    rest = b""
    try:
        for piece in chain([first], pieces):
            text = rest + piece.translate(_URL_SAFE, _PADDING)
            end = len(text) - len(text) % 4
            file.write(base64.b64decode(text[:end], validate=True))
            rest = text[end:]
        if len(rest) > 1:  # one character is less than a byte, so the file was cut there
            file.write(base64.b64decode(rest.ljust(4, b"="), validate=True))
    except binascii.Error:
        raise BadImage("its data is not base64. Send the file's bytes in base64.") from None
    return file.getvalue()
