"""Record the content of a model's files, so that a later change to them is noticed."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from launcher.checkpoint.files import sample_tensors
from launcher.checkpoint.text_files import matching_files
from launcher.errors import LaunchError

_MAX_SAMPLES = 2048  # in a folder; each is a seek, and a mixture may have 100,000 tensors


def stamp_files(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Return a digest of each matching file, by its path inside the folder.

    Times are left out, so a file that is restored from a copy is the same file.
    """
    paths = matching_files(folder, patterns)
    num_shards = sum(path.suffix == ".safetensors" for path in paths)
    max_samples = _MAX_SAMPLES // max(num_shards, 1) + 1
    return {str(path.relative_to(folder)): _stamp(path, max_samples) for path in paths}


def _stamp(path: Path, max_samples: int) -> str:
    """Hash a text file whole, and of weights, every tensor's header and samples of the data."""
    try:
        if path.suffix != ".safetensors":
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256()
        for sample in sample_tensors(path, max_samples):
            digest.update(sample)
        return digest.hexdigest()
    except (OSError, LaunchError):
        return "unreadable"
