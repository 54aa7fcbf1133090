"""Writing a file so that a reader sees the old content or the new, never a part."""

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


def write_bytes(path: Path, data: bytes, *, permissions_of: Path | None = None) -> None:
    """Replace the file at `path`, or the one that it links to, keeping its mode and owner.

    `permissions_of` names another file to take them from, as a backup does.
    """
    path = path.expanduser()
    try:
        existing = _status(path)
        if existing and not stat.S_ISREG(existing.st_mode):
            path.write_bytes(data)  # /dev/stdout or a pipe, which must stay what it is
            return
        if existing and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        _replace(path.resolve(), data, permissions_of.stat() if permissions_of else existing)
    except OSError as error:
        raise LaunchError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _replace(path: Path, data: bytes, original: os.stat_result | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".launch-{secrets.token_hex(8)}.tmp")
    # Whoever opens the scratch file while its mode is wider could read it later.
    opener = partial(os.open, mode=0o600 if original else 0o666)
    try:
        with open(scratch, "xb", opener=opener) as file:
            if original:
                _copy_permissions(original, file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _copy_permissions(original: os.stat_result, descriptor: int) -> None:
    """Copy the owner, group and mode as far as the user and the file system allow."""
    mode = stat.S_IMODE(original.st_mode)
    with suppress(OSError):
        os.fchown(descriptor, -1, original.st_gid)
        os.fchown(descriptor, original.st_uid, -1)
    if os.fstat(descriptor).st_gid != original.st_gid:
        mode &= ~stat.S_IRWXG  # those rights were another group's
    with suppress(OSError):
        os.fchmod(descriptor, mode)
