"""The format of a file that holds one block: a header, its tokens, a layout, and the bytes.

The checksum covers the file's name too, so a file that was renamed counts as damaged.
"""

import json
import struct
from array import array
from io import BufferedReader
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32  # the same checksum as zlib's, with vector instructions

from launcher.memory.costs import TOKEN_ID_BYTES
from launcher.memory.model_spec import PAGE_TOKENS
from launcher.settings.sizes import KIB

VERSION = 1  # raise it when this format, the names, or what a store saves changes

# A staging buffer is this much larger than its block, so that MLX never recycles it as a block.
# On CUDA, a buffer that the host has touched stays in memory that kernels read slowly, and MLX
# reuses a freed buffer for any array up to 32 KiB smaller.
SPARE_BYTES = 64 * KIB

_MAGIC = b"LAUNCHKV"
_HEADER = struct.Struct("<8sIIII")  # magic, version, bytes of tokens, bytes of layout, CRC-32
_MAX_LAYOUT_BYTES = 512 * KIB


class DamagedFile(ValueError):
    """A block file is truncated, corrupt or of another version."""


class SavedBlock(NamedTuple):
    """A block's contents on the host."""

    layout: Any  # JSON that describes the arrays in `data`, and how they nest
    data: bytes | memoryview  # when read from a file, it is the start of the buffer given


def encode(name: str, tokens: "array[int]", saved: SavedBlock) -> list[bytes | memoryview]:
    """Return the parts of the file `name`, in the order in which they are written."""
    token_data = tokens.tobytes()
    layout = json.dumps(saved.layout).encode()
    checksum = _checksum(name, token_data, layout, saved.data)
    header = _HEADER.pack(_MAGIC, VERSION, len(token_data), len(layout), checksum)
    return [header, token_data, layout, saved.data]


def read_tokens(file: BufferedReader) -> "array[int]":
    """Read only the tokens. They are not verified, since the checksum needs the whole file."""
    token_bytes, _, _ = _read_header(file)
    return array("i", file.read(token_bytes))


def read_block(file: BufferedReader, name: str, buffer: memoryview) -> SavedBlock:
    """Read the block in the file `name` into `buffer`, or raise DamagedFile."""
    token_bytes, layout_bytes, checksum = _read_header(file)
    token_data = file.read(token_bytes)
    layout = file.read(min(layout_bytes, _MAX_LAYOUT_BYTES))
    data = buffer[: file.readinto(buffer)]
    if _checksum(name, token_data, layout, data) != checksum:
        raise DamagedFile("its checksum is wrong")
    return SavedBlock(json.loads(layout), data)


def _read_header(file: BufferedReader) -> tuple[int, int, int]:
    """Check the header, and return the sizes of the tokens and the layout, and the checksum."""
    header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    magic, version, token_bytes, layout_bytes, checksum = _HEADER.unpack(header)
    if (magic, version) != (_MAGIC, VERSION) or token_bytes > PAGE_TOKENS * TOKEN_ID_BYTES:
        raise DamagedFile(f"it is no block of version {VERSION}")
    return token_bytes, layout_bytes, checksum


def _checksum(name: str, *parts: bytes | memoryview) -> int:
    checksum = crc32(f"{name} {[len(part) for part in parts]}".encode())
    for part in parts:
        checksum = crc32(part, checksum)
    return checksum
