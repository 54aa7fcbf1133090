"""The disk cache's folder: private to one user, limited in size, and shared between processes.

Writers take turns on a lock file, which also holds an upper bound on the bytes in use. Readers take
no lock. Nothing is fsynced, because a file that a power cut corrupts fails its checksum.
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

HINT_SUFFIX = ".hint"  # hints are the only cache files outside the subfolders
LOCK_WAIT_SECONDS = 3

_ROOT_NAME = "prompt-blocks"  # inside the configured folder; nothing else there is touched
_LOCK = "lock"
_SCRATCH = "scratch"
_SUBFOLDER = re.compile(r"[0-9a-f]{32}")
_LOCK_POLL_SECONDS = 0.002
_SECTOR_BYTES = 4096
_FREED_DIVISOR = 16  # a full folder frees 1/16 of its limit at once, since that takes a scan

_open_private = partial(os.open, mode=0o600)


def size_on_disk(size_bytes: int) -> int:
    """Return what a file counts against the limit: whole sectors, plus one for its subfolder."""
    return (-(-size_bytes // _SECTOR_BYTES) + 1) * _SECTOR_BYTES


class CacheFolder:
    """Stores files named `subfolder/file`, and evicts those with the oldest mtime first."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self.root = path / _ROOT_NAME
        self.limit_bytes = limit_bytes
        self._lock_timed_out = False
        with suppress(OSError):  # each write tries again, and reports the cause
            self._create_root()

    def is_ours(self) -> bool:
        """Return whether the folder exists and is this user's. Others' files are not trusted."""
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
        """Set the mtime of each named file, and so its place in the eviction order."""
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
        """Write a file atomically, evicting old files if needed.

        Return False if the file does not fit without evicting one of `spared`.
        """
        file_bytes = size_on_disk(sum(map(len, parts)))
        scratch = self.root / _SCRATCH
        with self._locked() as lock:
            stored_count = os.pread(lock, 20, 0)
            used_bytes = int(stored_count) if stored_count.isdigit() else self.limit_bytes
            if used_bytes + file_bytes > self.limit_bytes:
                target_bytes = self.limit_bytes - self.limit_bytes // _FREED_DIVISOR - file_bytes
                used_bytes = self._shrink(target_bytes, spared)
            if used_bytes + file_bytes > self.limit_bytes:
                return False
            _set_count(lock, used_bytes + file_bytes)
            try:
                with open(scratch, "wb", opener=_open_private) as file:
                    file.writelines(parts)
                (self.root / name).parent.mkdir(0o700, exist_ok=True)
                scratch.replace(self.root / name)
            finally:
                scratch.unlink(missing_ok=True)
        return True

    def recount(self) -> None:
        """Count the files again and enforce the limit, which may have been lowered since."""
        with self._locked() as lock:
            _set_count(lock, self._shrink(self.limit_bytes, ()))

    def _create_root(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        if not self.is_ours():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        self.root.chmod(0o700)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Hold the writers' lock, and yield the lock file's descriptor."""
        self._create_root()  # the user may have deleted the folder
        lock = _open_private(self.root / _LOCK, os.O_RDWR | os.O_CREAT)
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

    def _shrink(self, max_bytes: int, spared: Collection[str]) -> int:
        """Remove the oldest files until `max_bytes` is met, and return the bytes still in use.

        One scan finds the age up to which files must go, and a second removes them. Sorting a
        list of all names instead would take much memory, and hold the GIL against the engine.
        """
        self.remove([_SCRATCH])  # left behind by a writer that was killed
        used_bytes = 0
        times_ns = array("q")
        sizes = array("q")
        for name, time_ns, file_bytes in self._scan():
            used_bytes += file_bytes
            if name not in spared:
                times_ns.append(time_ns)
                sizes.append(file_bytes)
        if used_bytes <= max_bytes or not sizes:
            return used_bytes
        cutoff_ns, excess_at_cutoff_bytes = _find_cutoff(times_ns, sizes, used_bytes - max_bytes)
        for name, time_ns, file_bytes in self._scan():
            if name in spared or time_ns > cutoff_ns:
                continue
            if time_ns == cutoff_ns:  # on a coarse clock, many files have the same time
                if excess_at_cutoff_bytes <= 0:
                    continue
                excess_at_cutoff_bytes -= file_bytes
            self.remove([name])
            used_bytes -= file_bytes
        return used_bytes

    def _scan(self) -> Iterator[tuple[str, int, int]]:
        """Yield each file's name, mtime and charge against the limit."""
        for name in self._all_names():
            try:
                status = os.lstat(f"{self.root}/{name}")
            except FileNotFoundError:
                continue
            yield name, status.st_mtime_ns, size_on_disk(status.st_size)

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
    """Store the number of bytes in use in the lock file."""
    os.pwrite(lock, b"%020d" % used_bytes, 0)
