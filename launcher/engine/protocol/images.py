"""The pictures of a request, as the server hands them to the engine."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zlib_ng import zlib_ng

from launcher.memory.image_layouts import Size


@dataclass(frozen=True)
class Pixels:
    """A decoded picture, at the size that `ImageLayout.resized` chose.

    It is held deflated, because an agent sends all of its screenshots again with every turn, and
    the engine reads only those that no cache has.
    """

    hash: bytes  # SHA-256 of the size and the pixels; every cache knows the picture by it
    size: Size
    deflated: bytes = field(repr=False, compare=False)

    @classmethod
    def of(cls, size: Size, rgb: bytes) -> "Pixels":
        """Take 8-bit RGB pixels row by row, as Pillow's `tobytes` gives them."""
        digest = hashlib.sha256(f"{size.width}x{size.height}:".encode())
        digest.update(rgb)
        return cls(digest.digest(), size, zlib_ng.compress(rgb, 1))

    def rgb(self) -> bytes:
        return zlib_ng.decompress(self.deflated, bufsize=3 * self.size.pixels)


class ImageItem(NamedTuple):
    """One picture, and the part of the prompt from its first image token to its last.

    Other tokens, such as row breaks, may lie between those. The prompt goes on after the last.
    """

    offset: int
    length: int
    pixels: Pixels

    @property
    def end(self) -> int:
        return self.offset + self.length


class ImagePart(NamedTuple):
    """The part of a picture that lies in a prefill chunk."""

    item: ImageItem
    first_row: int  # how many of the picture's image tokens come before the chunk


class EncodingWork(NamedTuple):
    """An order to encode a picture until `cost_left` of its whole `cost` remains."""

    pixels: Pixels
    cost: int
    cost_left: int


class EncoderStep(NamedTuple):
    """What the encoder does before a step's forward passes."""

    freed: Sequence[bytes] = ()  # the hashes of encodings to drop, finished or not
    work: Sequence[EncodingWork] = ()
