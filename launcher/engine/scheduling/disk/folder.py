"""A private folder of files under a limit, which several processes may share.

Writers take turns on a lock file, which also holds a count that is never below the bytes in use.
Readers take no lock. Nothing is synced, since a file that a power cut spoils fails its checksum.
"""

import errno
import fcntl
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from launcher.errors import LaunchError

_OURS = "prompt-blocks"  # nothing beside it is touched
_LOCK, _SCRATCH = "lock", "scratch"
_SUBFOLDER = re.compile(r"[0-9a-f]{32}")
_SECTOR_BYTES = 4096
_FREED_SHARE = 16  # a full folder gives up this part at once, since that takes a scan of it all

_private = partial(os.open, mode=0o600)


def charge(size_bytes: int) -> int:
    """What a file takes from the limit: its sectors, and one for its subfolder."""
    return (-(-size_bytes // _SECTOR_BYTES) + 1) * _SECTOR_BYTES


class Folder:
    """A file's name is `subfolder/file`, and the oldest by its time of modification goes first."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self.root, self.limit_bytes = path / _OURS, limit_bytes
        try:
            self._make()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise LaunchError(
                    f"Cannot keep the prompt cache in {self.root}: {error.strerror}. "
                    "Choose another folder with --prompt-cache-dir."
                ) from None

    def has(self, name: str) -> bool:
        return os.path.isfile(f"{self.root}/{name}")

    def names_in(self, subfolder: str) -> list[str]:
        try:
            return [f"{subfolder}/{file}" for file in os.listdir(f"{self.root}/{subfolder}")]
        except OSError:
            return []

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
        if self.root.lstat().st_uid != os.getuid():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        self.root.chmod(0o700)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self._make()  # its user may have deleted it
        lock = _private(self.root / _LOCK, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock
        finally:
            os.close(lock)

    def _shrink(self, most_bytes: int, spared: Collection[str]) -> int:
        """Remove the oldest files, and return the bytes that are left."""
        self.remove([_SCRATCH])  # of a writer that was killed
        subfolders, files = list(filter(_SUBFOLDER.fullmatch, os.listdir(self.root))), []
        for name in (name for subfolder in subfolders for name in self.names_in(subfolder)):
            with suppress(FileNotFoundError):
                status = os.lstat(f"{self.root}/{name}")
                files.append((status.st_mtime_ns, charge(status.st_size), name))
        used = sum(size for _, size, _ in files)
        for _, size, name in sorted(files):
            if used > most_bytes and name not in spared:
                self.remove([name])
                used -= size
        for subfolder in subfolders:
            with suppress(OSError):  # unless it is empty
                os.rmdir(f"{self.root}/{subfolder}")
        return used


def _set_count(lock: int, used_bytes: int) -> None:
    os.pwrite(lock, b"%020d" % used_bytes, 0)
