"""Write files atomically: a reader sees the old content or the new, never a partial file."""

import errno
import os
import secrets
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

from launcher.errors import LaunchError


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(
    path: Path, data: bytes, *, permissions_of: Path | None = None, private: bool = False
) -> None:
    """Replace the file at `path`, or the one that it links to, keeping its mode and owner.

    With `permissions_of`, the mode and owner come from that file instead. Backups use this.
    A `private` file can be read by this user alone, whatever the file that it replaces allowed.
    """
    path = path.expanduser()
    try:
        existing = _stat_or_none(path)
        if existing and not stat.S_ISREG(existing.st_mode):
            path.write_bytes(data)  # /dev/stdout or a pipe must not be replaced by a file
            return
        if existing and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        original = permissions_of.stat() if permissions_of else existing
        _replace(path.resolve(), data, None if private else original, private)
    except OSError as error:
        raise LaunchError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def _stat_or_none(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _replace(path: Path, data: bytes, original: os.stat_result | None, private: bool) -> None:
    """Write a temporary file beside `path`, with the permissions of `original`, and rename it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".launch-{secrets.token_hex(8)}.tmp")
    # Start private: anyone who opened the file under a wider mode could still read it later.
    opener = partial(os.open, mode=0o600 if original or private else 0o666)
    try:
        with open(temporary, "xb", opener=opener) as file:
            if original:
                _copy_permissions(original, file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(original: os.stat_result, descriptor: int) -> None:
    """Copy the owner, group and mode as far as the user and the file system allow."""
    mode = stat.S_IMODE(original.st_mode)
    with suppress(OSError):
        os.fchown(descriptor, -1, original.st_gid)
        os.fchown(descriptor, original.st_uid, -1)
    if os.fstat(descriptor).st_gid != original.st_gid:
        mode &= ~stat.S_IRWXG  # the group permissions were meant for a different group
    with suppress(OSError):
        os.fchmod(descriptor, mode)
