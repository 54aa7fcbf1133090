"""The format of a file that holds one block: a header, its tokens, a layout, and the bytes.

The checksum covers the file's name too, so a file under another's name is damaged.
"""

import json
import struct
import zlib
from array import array
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np

from launcher.memory.costs import TOKEN_ID_BYTES
from launcher.memory.model_spec import PAGE_TOKENS
from launcher.settings.sizes import KIB

VERSION = 1  # raise it when this format, the names, or what a store saves changes

# On CUDA a buffer that the host has touched stays where kernels read it slowly, and MLX reuses it
# for any array up to 32 KiB smaller. With this much more than a block, it never becomes one.
SPARE_BYTES = 64 * KIB

_MAGIC = b"LAUNCHKV"
_HEADER = struct.Struct("<8sIIII")  # magic, version, bytes of tokens, bytes of layout, CRC-32
_MOST_LAYOUT_BYTES = 512 * KIB


class DamagedFile(ValueError):
    pass


class SavedBlock(NamedTuple):
    """A block's contents on the host."""

    layout: Any  # as JSON: the arrays in `data`, and how they nest
    data: bytes | memoryview  # once read, it goes on with SPARE_BYTES


def encode(name: str, tokens: "array[int]", saved: SavedBlock) -> list[bytes | memoryview]:
    own, layout = tokens.tobytes(), json.dumps(saved.layout).encode()
    checksum = _checksum(name, own, layout, saved.data)
    return [_HEADER.pack(_MAGIC, VERSION, len(own), len(layout), checksum), own, layout, saved.data]


def read_tokens(file: BufferedReader) -> "array[int]":
    """Unchecked, since the checksum needs the whole file."""
    return array("i", file.read(_read_header(file)[0]))


def read_block(file: BufferedReader, name: str, block_bytes: int) -> SavedBlock:
    token_bytes, layout_bytes, checksum = _read_header(file)
    tokens, layout = file.read(token_bytes), file.read(min(layout_bytes, _MOST_LAYOUT_BYTES))
    data = np.zeros(block_bytes + SPARE_BYTES, np.uint8).data
    size = file.readinto(data)
    if _checksum(name, tokens, layout, data[:size]) != checksum:
        raise DamagedFile("its checksum is wrong")
    return SavedBlock(json.loads(layout), data)


def _read_header(file: BufferedReader) -> tuple[int, int, int]:
    header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    magic, version, token_bytes, layout_bytes, checksum = _HEADER.unpack(header)
    if (magic, version) != (_MAGIC, VERSION) or token_bytes > PAGE_TOKENS * TOKEN_ID_BYTES:
        raise DamagedFile(f"it is no block of version {VERSION}")
    return token_bytes, layout_bytes, checksum


def _checksum(name: str, *parts: bytes | memoryview) -> int:
    checksum = zlib.crc32(f"{name} {[len(part) for part in parts]}".encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
