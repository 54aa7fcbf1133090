"""The format of a file that holds one block: a header, its tokens, a layout, and the bytes.

The checksum covers the file's name too, so a file under another's name is damaged.
"""

import json
import struct
import zlib
from array import array
from typing import IO, Any, NamedTuple

from launcher.planning.shape import PAGE_TOKENS

VERSION = 1  # raise it when this format, the names, or what a store saves changes

_MAGIC = b"LAUNCHKV"
_HEADER = struct.Struct("<8sIIII")  # magic, version, bytes of tokens, bytes of layout, CRC-32
_TOKEN_BYTES = 4


class Damaged(ValueError):
    pass


class Saved(NamedTuple):
    """A block's contents on the host."""

    layout: Any  # as JSON: the arrays in `data`, and how they nest
    data: bytes | memoryview


def encode(name: str, tokens: "array[int]", saved: Saved) -> list[bytes | memoryview]:
    own, layout = tokens.tobytes(), json.dumps(saved.layout).encode()
    checksum = _checksum(name, own, layout, saved.data)
    return [_HEADER.pack(_MAGIC, VERSION, len(own), len(layout), checksum), own, layout, saved.data]


def read_tokens(file: IO[bytes]) -> "array[int]":
    """Unchecked, since the checksum needs the whole file."""
    return array("i", file.read(_read_header(file)[0]))


def read_block(file: IO[bytes], name: str, most_bytes: int) -> Saved:
    token_bytes, layout_bytes, checksum = _read_header(file)
    rest = memoryview(file.read(most_bytes))
    end = token_bytes + layout_bytes
    if _checksum(name, rest[:token_bytes], rest[token_bytes:end], rest[end:]) != checksum:
        raise Damaged("its checksum is wrong")
    return Saved(json.loads(bytes(rest[token_bytes:end])), rest[end:])


def _read_header(file: IO[bytes]) -> tuple[int, int, int]:
    header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    magic, version, token_bytes, layout_bytes, checksum = _HEADER.unpack(header)
    if (magic, version) != (_MAGIC, VERSION) or token_bytes > PAGE_TOKENS * _TOKEN_BYTES:
        raise Damaged(f"it is no block of version {VERSION}")
    return token_bytes, layout_bytes, checksum


def _checksum(name: str, *parts: bytes | memoryview) -> int:
    checksum = zlib.crc32(f"{name} {[len(part) for part in parts]}".encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
