"""A private folder of files under a limit, which several processes may share.

Writers take turns on a lock file, which also holds a count that is never below the bytes in use.
Readers take no lock. Nothing is synced, since a file that a power cut spoils fails its checksum.
"""

import errno
import fcntl
import os
import re
import time
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

HINT_SUFFIX = ".hint"  # of the files that lie in no subfolder
LOCK_WAIT_SECONDS = 3

_OURS = "prompt-blocks"  # nothing beside it is touched
_LOCK, _SCRATCH = "lock", "scratch"
_SUBFOLDER = re.compile(r"[0-9a-f]{32}")
_LOCK_POLL_SECONDS = 0.002
_SECTOR_BYTES = 4096
_FREED_SHARE = 16  # a full folder gives up this part at once, since that takes a scan of it all

_private = partial(os.open, mode=0o600)


def charge(size_bytes: int) -> int:
    """What a file takes from the limit: its sectors, and one for its subfolder."""
    return (-(-size_bytes // _SECTOR_BYTES) + 1) * _SECTOR_BYTES


class CacheFolder:
    """A file's name is `subfolder/file`, and the oldest by its time of modification goes first."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self.root, self.limit_bytes = path / _OURS, limit_bytes
        self._lock_timed_out = False
        with suppress(OSError):  # each write tries again, and reports the cause
            self._make()

    def is_ours(self) -> bool:
        """Return whether the folder exists and is this user's. Another's files could mislead."""
        try:
            return self.root.lstat().st_uid == os.getuid()
        except OSError:
            return False

    def has(self, name: str) -> bool:
        return os.path.isfile(f"{self.root}/{name}")

    def names_in(self, subfolder: str) -> Iterator[str]:
        with suppress(OSError), os.scandir(f"{self.root}/{subfolder}") as entries:
            for entry in entries:
                yield f"{subfolder}/{entry.name}"

    def touch(self, times_ns: Mapping[str, int]) -> None:
        for name, time_ns in times_ns.items():
            with suppress(OSError):
                os.utime(self.root / name, ns=(time_ns, time_ns))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(self.root / name)

    def write(
        self, name: str, parts: Sequence[bytes | memoryview], spared: Collection[str]
    ) -> bool:
        """Whether there was room without removing any of `spared`."""
        size, scratch = charge(sum(map(len, parts))), self.root / _SCRATCH
        with self._locked() as lock:
            count = os.pread(lock, 20, 0)
            used = int(count) if count.isdigit() else self.limit_bytes
            if used + size > self.limit_bytes:
                room = self.limit_bytes - self.limit_bytes // _FREED_SHARE - size
                used = self._shrink(room, spared)
            if used + size > self.limit_bytes:
                return False
            _set_count(lock, used + size)
            try:
                with open(scratch, "wb", opener=_private) as file:
                    file.writelines(parts)
                (self.root / name).parent.mkdir(0o700, exist_ok=True)
                scratch.replace(self.root / name)
            finally:
                scratch.unlink(missing_ok=True)
        return True

    def recount(self) -> None:
        """The limit may be lower than when the files were written."""
        with self._locked() as lock:
            _set_count(lock, self._shrink(self.limit_bytes, ()))

    def _make(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        if not self.is_ours():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        self.root.chmod(0o700)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self._make()  # its user may have deleted it
        lock = _private(self.root / _LOCK, os.O_RDWR | os.O_CREAT)
        try:
            self._acquire(lock)
            yield lock
        finally:
            os.close(lock)

    def _acquire(self, lock: int) -> None:
        """Take the lock, or raise TimeoutError: its holder may be suspended for any time.

        After one timeout, later calls try only once, so that a queue of writes ends quickly.
        """
        deadline = time.monotonic() + (0 if self._lock_timed_out else LOCK_WAIT_SECONDS)
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    self._lock_timed_out = True
                    cause = "another process holds its lock, perhaps a suspended server"
                    raise TimeoutError(errno.ETIMEDOUT, cause) from None
                time.sleep(_LOCK_POLL_SECONDS)
            else:
                self._lock_timed_out = False
                return

    def _shrink(self, most_bytes: int, spared: Collection[str]) -> int:
        """Remove the oldest files, and return the bytes that are left.

        One scan finds the age up to which files must go, and a second removes them. Sorting a
        list of all names instead would take much memory, and hold the GIL against the engine.
        """
        self.remove([_SCRATCH])  # of a writer that was killed
        used = 0
        times_ns = array("q")
        sizes = array("q")
        for name, time_ns, size in self._scan():
            used += size
            if name not in spared:
                times_ns.append(time_ns)
                sizes.append(size)
        if used <= most_bytes or not sizes:
            return used
        cutoff_ns, due_at_cutoff = _find_cutoff(times_ns, sizes, used - most_bytes)
        for name, time_ns, size in self._scan():
            if name in spared or time_ns > cutoff_ns:
                continue
            if time_ns == cutoff_ns:  # on a coarse clock, many files have the same time
                if due_at_cutoff <= 0:
                    continue
                due_at_cutoff -= size
            self.remove([name])
            used -= size
        return used

    def _scan(self) -> Iterator[tuple[str, int, int]]:
        """Yield each file's name, time of modification and charge."""
        for name in self._all_names():
            try:
                status = os.lstat(f"{self.root}/{name}")
            except FileNotFoundError:
                continue
            yield name, status.st_mtime_ns, charge(status.st_size)

    def _all_names(self) -> Iterator[str]:
        """Yield the names of all our files, and remove each subfolder that is then empty."""
        with os.scandir(self.root) as entries:
            for entry in entries:
                if entry.name.endswith(HINT_SUFFIX):
                    yield entry.name
                elif _SUBFOLDER.fullmatch(entry.name):
                    yield from self.names_in(entry.name)
                    with suppress(OSError):
                        os.rmdir(entry.path)


def _find_cutoff(times_ns: "array[int]", sizes: "array[int]", excess_bytes: int) -> tuple[int, int]:
    """Return the time of the newest file that must go, and the bytes to remove at that time."""
    file_times = np.asarray(times_ns)
    file_sizes = np.asarray(sizes)
    oldest_first = np.argsort(file_times)
    freed_bytes = np.cumsum(file_sizes[oldest_first])
    last = min(int(np.searchsorted(freed_bytes, excess_bytes)), len(sizes) - 1)
    cutoff_ns = int(file_times[oldest_first[last]])
    return cutoff_ns, excess_bytes - int(file_sizes[file_times < cutoff_ns].sum())


def _set_count(lock: int, used_bytes: int) -> None:
    os.pwrite(lock, b"%020d" % used_bytes, 0)
