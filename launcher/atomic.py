"""Writing a file so that a reader sees the old content or the new, never a part."""

import os
from pathlib import Path

from launcher.errors import LaunchError


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, data: bytes) -> None:
    path = path.expanduser().resolve()
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise LaunchError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
