"""The memory that requests may hold outside the engine's caches, and what each has taken of it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from tempfile import TemporaryFile
from typing import IO

from launcher.settings.sizes import KIB
from server.api.common.errors import ApiError

PIECE_BYTES = 8 * KIB  # of one read or write
_FREE_BYTES = 512  # a spool's first bytes are part of what its choice was charged


@dataclass
class QueueMemory:
    limit_bytes: int
    used_bytes: int = 0

    @property
    def admissible_bytes(self) -> int:
        """The rest is kept for the answers of requests that are running."""
        return self.limit_bytes * 7 // 8

    @property
    def overdrawn(self) -> bool:
        return self.used_bytes > self.limit_bytes


class Reservation:
    """One request's part of the allowance."""

    def __init__(self, allowance: QueueMemory) -> None:
        self.allowance, self.bytes = allowance, 0
        self.spools: set[Spool] = set()

    def add(self, size: int) -> None:
        self.bytes += size
        self.allowance.used_bytes += size

    def add_within(self, size: int, ceiling_bytes: int) -> bool:
        if fits := self.allowance.used_bytes + size <= ceiling_bytes:
            self.add(size)
        return fits

    def close_spools(self) -> None:
        for spool in list(self.spools):
            spool.close()

    def release(self) -> None:
        self.add(-self.bytes)


class Spool:
    """Bytes that stay in memory while half of the allowance is free, and else wait on disk."""

    def __init__(self, charge: Reservation) -> None:
        self.size = self._charged = 0
        self._charge, self._memory = charge, bytearray()
        self._file: IO[bytes] | None = None
        charge.spools.add(self)

    def write(self, data: bytes) -> None:
        self.size += len(data)
        if not self._file and self._grow():
            self._memory += data
            return
        with _disk_errors():
            if not self._file:
                self._file = TemporaryFile(buffering=_FREE_BYTES)  # noqa: SIM115
                self._file.write(self._memory)
                self._free()
            self._file.write(data)

    def read(self) -> bytes:
        if not self._file:
            return bytes(self._memory)
        with _disk_errors():
            self._file.seek(0)
            return self._file.read()

    def pieces(self) -> Iterator[bytes]:
        if not self._file:
            for start in range(0, self.size, PIECE_BYTES):
                yield bytes(self._memory[start : start + PIECE_BYTES])
            return
        with _disk_errors():
            self._file.seek(0)
            yield from iter(partial(self._file.read, PIECE_BYTES), b"")

    def close(self) -> None:
        self._charge.spools.discard(self)
        self._free()
        if self._file:
            with suppress(OSError):  # it flushes what nobody will read
                self._file.close()

    def _grow(self) -> bool:
        more = max(self.size * 9 // 8 - _FREE_BYTES - self._charged, 0)  # a bytearray's own margin
        if more and not self._charge.add_within(more, self._charge.allowance.limit_bytes // 2):
            return False
        self._charged += more
        return True

    def _free(self) -> None:
        self._charge.add(-self._charged)
        self._memory, self._charged = bytearray(), 0


def size_of(value: object) -> int:
    """The memory of plain data, with all that it holds."""
    total, seen, pending = 0, set(), [value]
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        total += sys.getsizeof(each)
        if isinstance(each, dict):
            pending += [*each, *each.values()]
        elif isinstance(each, list | tuple | set | frozenset):
            pending += each
        elif isinstance(each, partial):
            pending += [each.args, each.keywords]
        elif is_dataclass(each) and not isinstance(each, type):
            pending += [getattr(each, field.name) for field in fields(each)]
    return total


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = (
            f"The server cannot use its temporary folder, where large bodies and answers wait: "
            f"{error.strerror}. Start it with TMPDIR set to a writable folder that has space."
        )
        raise ApiError(500, "storage_error", message) from None
