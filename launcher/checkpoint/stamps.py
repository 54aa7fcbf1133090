"""Record the state of a model's files, so that a later change to them is noticed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from launcher.checkpoint.text_files import matching_files

_SAMPLES = 16
_SAMPLE_BYTES = 4096


def stamp_files(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Return a stamp for each matching file, by its path inside the folder."""
    return {
        str(path.relative_to(folder)): _stamp(path) for path in matching_files(folder, patterns)
    }


def _stamp(path: Path) -> str:
    """Hash a text file whole. Of weights, take the size, the time of writing and some samples.

    The samples tell files apart where an image or a store gives them all one time. The inode and
    its time of change are left out, since chmod, a backup or a new mount moves them.
    """
    try:
        with path.open("rb") as file:
            if path.suffix != ".safetensors":
                return hashlib.file_digest(file, "sha256").hexdigest()
            status = os.fstat(file.fileno())
            digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode())
            for number in range(_SAMPLES):
                offset = status.st_size * number // _SAMPLES
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
            return digest.hexdigest()
    except OSError:
        return "unreadable"
