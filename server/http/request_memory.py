"""Counting the memory that requests hold outside the engine's caches."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO

from launcher.engine.protocol.images import Pixels
from launcher.hardware.temporary_folder import temporary_folder
from launcher.settings.sizes import KIB
from server.api.common.errors import ApiError

PIECE_BYTES = 8 * KIB  # of one read or write
STASH_BYTES = 64 * KIB  # the most of a stash that stays in memory
_FREE_BYTES = 512  # a spool's first bytes are part of what its choice was charged


@dataclass
class QueueMemory:
    """The memory that all requests may hold together, and how much of it they use."""

    limit_bytes: int
    used_bytes: int = 0

    @property
    def admissible_bytes(self) -> int:
        """How much new requests may fill. The rest is for the outputs of running requests."""
        return self.limit_bytes * 7 // 8

    @property
    def overdrawn(self) -> bool:
        return self.used_bytes > self.limit_bytes


class Reservation:
    """The part of the queue's memory that one request holds."""

    def __init__(self, queue_memory: QueueMemory) -> None:
        self.queue_memory = queue_memory
        self.bytes = 0
        self.spools: set[Spool] = set()
        self.pictures: list[Pixels] = []  # held, so that they stay in the pixel store

    def add(self, size: int) -> None:
        self.bytes += size
        self.queue_memory.used_bytes += size

    def add_within(self, size: int, ceiling_bytes: int) -> bool:
        """Reserve `size` more bytes, unless all requests would then pass `ceiling_bytes`."""
        if fits := self.queue_memory.used_bytes + size <= ceiling_bytes:
            self.add(size)
        return fits

    def close_spools(self) -> None:
        for spool in list(self.spools):
            spool.close()

    def release(self) -> None:
        self.add(-self.bytes)
        self.pictures = []


class Spool:
    """A byte buffer that moves to a temporary file once half of the queue's memory is in use."""

    def __init__(self, reservation: Reservation) -> None:
        self.size = self._charged_bytes = 0
        self._reservation = reservation
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        reservation.spools.add(self)

    def write(self, data: bytes) -> None:
        self.size += len(data)
        if not self._file and self._reserve_growth():
            self._memory += data
            return
        with disk_errors():
            if not self._file:
                self._file = TemporaryFile(buffering=_FREE_BYTES, dir=temporary_folder())  # noqa: SIM115
                self._file.write(self._memory)
                self._free()
            self._file.write(data)

    def read(self) -> bytes:
        if not self._file:
            return bytes(self._memory)
        with disk_errors():
            self._file.seek(0)
            return self._file.read()

    def pieces(self) -> Iterator[bytes]:
        if not self._file:
            for start in range(0, self.size, PIECE_BYTES):
                yield bytes(self._memory[start : start + PIECE_BYTES])
            return
        with disk_errors():
            self._file.seek(0)
            yield from iter(partial(self._file.read, PIECE_BYTES), b"")

    def close(self) -> None:
        self._reservation.spools.discard(self)
        self._free()
        if self._file:
            with suppress(OSError):  # it flushes what nobody will read
                self._file.close()

    def _reserve_growth(self) -> bool:
        """Reserve memory for the buffer's present size, and return whether there was room."""
        extra_bytes = max(
            self.size * 9 // 8 - _FREE_BYTES - self._charged_bytes, 0
        )  # a bytearray's own margin
        if extra_bytes and not self._reservation.add_within(
            extra_bytes, self._reservation.queue_memory.limit_bytes // 2
        ):
            return False
        self._charged_bytes += extra_bytes
        return True

    def _free(self) -> None:
        self._reservation.add(-self._charged_bytes)
        self._memory = bytearray()
        self._charged_bytes = 0


class Stash:
    """Bytes that a request reads back later. Past STASH_BYTES they move to a temporary file.

    Unlike a spool it needs no reservation, so a tokenizer's thread can fill it.
    """

    def __init__(self) -> None:
        self.size = 0
        self._file = SpooledTemporaryFile(STASH_BYTES, dir=temporary_folder())  # noqa: SIM115

    def append(self, data: bytes) -> tuple[int, int]:
        """Store bytes, and return their start and end. Nothing may be appended after a read."""
        with disk_errors():
            self._file.write(data)
        self.size += len(data)
        return self.size - len(data), self.size

    def read(self, start: int, end: int) -> bytes:
        with disk_errors():
            self._file.seek(start)
            return self._file.read(end - start)

    def close(self) -> None:
        with suppress(OSError):  # it flushes what nobody will read
            self._file.close()


def size_of(value: object) -> int:
    """Return the memory that plain data takes, including everything that it refers to."""
    total = 0
    seen = set()
    pending = [value]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        total += sys.getsizeof(item)
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | frozenset):
            pending += item
        elif isinstance(item, partial):
            pending += [item.args, item.keywords]
        elif is_dataclass(item) and not isinstance(item, type):
            pending += [getattr(item, field.name) for field in fields(item)]
    return total


@contextmanager
def disk_errors() -> Iterator[None]:
    """Report a failure of a temporary file as an ApiError."""
    try:
        yield
    except OSError as error:
        message = (
            f"The server cannot use its temporary folder, where large bodies and answers wait: "
            f"{error.strerror}. Start it with TMPDIR set to a writable folder that has space."
        )
        raise ApiError(500, "storage_error", message) from None
