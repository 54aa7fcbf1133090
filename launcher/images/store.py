"""Keeping decoded pictures in a temporary file, which the engine reads when it needs one.

An agent sends all of its screenshots again with every turn. Each is decoded once, and a request
holds only its place in the file. The file has no name, so nothing outlasts the process.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from tempfile import TemporaryFile
from weakref import WeakValueDictionary

from launcher.engine.protocol.images import Pixels
from launcher.engine.protocol.stored_pixels import FileRange, StoredPixels
from launcher.hardware.temporary_folder import temporary_folder
from launcher.settings.sizes import MIB

_KEPT_BYTES = 256 * MIB
_KEPT_PICTURES = 2048


class PixelStore:
    """Pictures by a key that names their file. Threads may share it.

    A picture stays while anything refers to its Pixels, and the store refers to the latest used.
    """

    def __init__(self, kept_bytes: int = _KEPT_BYTES) -> None:
        self._file = TemporaryFile(dir=temporary_folder())  # noqa: SIM115
        self._kept_bytes = kept_bytes
        self._lock = threading.Lock()
        self._pictures: WeakValueDictionary[Hashable, StoredPixels] = WeakValueDictionary()
        self._recent: OrderedDict[Hashable, StoredPixels] = OrderedDict()

    def fileno(self) -> int:
        """Return the file's descriptor, which an engine's process must inherit."""
        return self._file.fileno()

    def get(self, key: Hashable) -> Pixels | None:
        with self._lock:
            return self._use(key)

    def add(self, key: Hashable, pixels: Pixels) -> Pixels:
        """Store a picture that is in memory, and return it as it is in the file."""
        data = pixels.deflated
        with self._lock:
            if known := self._use(key):
                return known
            self._forget_oldest(len(data))
            place = FileRange(self.fileno(), self._find_gap(len(data)), len(data))
            self._file.seek(place.offset)
            self._file.write(data)
            self._file.flush()
            stored = self._pictures[key] = self._recent[key] = StoredPixels(
                pixels.hash, pixels.size, b"", place
            )
            return stored

    def _use(self, key: Hashable) -> Pixels | None:
        if pixels := self._pictures.get(key):
            self._recent[key] = pixels
            self._recent.move_to_end(key)
        return pixels

    def _forget_oldest(self, new_bytes: int) -> None:
        total_bytes = new_bytes + sum(pixels.place.size for pixels in self._recent.values())
        while self._recent and (
            total_bytes > self._kept_bytes or len(self._recent) >= _KEPT_PICTURES
        ):
            total_bytes -= self._recent.popitem(last=False)[1].place.size

    def _find_gap(self, size: int) -> int:
        """Return the first offset with `size` free bytes, and free the file's unused end."""
        gaps = []
        end = 0
        for place in sorted(pixels.place for pixels in self._pictures.values()):
            if place.offset - end >= size:
                gaps.append(end)
            end = place.offset + place.size
        os.ftruncate(self.fileno(), end)
        return min(gaps, default=end)
