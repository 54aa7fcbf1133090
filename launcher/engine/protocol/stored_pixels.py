"""A picture that the engine reads from the server's pixel store, and only if it has to."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from zlib_ng import zlib_ng

from launcher.engine.protocol.images import Pixels


class FileRange(NamedTuple):
    """Bytes of an open file. The engine's process inherits the descriptor, under its number."""

    descriptor: int
    offset: int
    size: int


@dataclass(frozen=True)
class StoredPixels(Pixels):
    """Pixels whose deflated bytes are at `place`, and not in memory."""

    place: FileRange

    def rgb(self) -> bytes:
        deflated = os.pread(self.place.descriptor, self.place.size, self.place.offset)
        return zlib_ng.decompress(deflated, bufsize=3 * self.size.pixels)
