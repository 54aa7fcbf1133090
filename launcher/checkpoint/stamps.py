"""Digest a model's files, so that a later change to them can be detected."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from launcher.checkpoint.files import sample_tensors
from launcher.checkpoint.text_files import matching_files
from launcher.errors import LaunchError

_MAX_SAMPLES = 2048  # per folder; each costs a seek, and an MoE model may have 100,000 tensors


def stamp_files(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Return a digest of each matching file, by its path inside the folder.

    Modification times are ignored, so a file restored from a copy counts as unchanged.
    """
    paths = matching_files(folder, patterns)
    num_shards = sum(path.suffix == ".safetensors" for path in paths)
    max_samples = _MAX_SAMPLES // max(num_shards, 1) + 1
    return {str(path.relative_to(folder)): _stamp(path, max_samples) for path in paths}


def _stamp(path: Path, max_samples: int) -> str:
    """Hash a file. Of a safetensors file, only the headers and samples of the data are hashed."""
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
