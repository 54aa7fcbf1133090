"""Choose a folder for the temporary files that hold what the budget has no room for."""

import logging
import os
from functools import cache
from pathlib import Path
from tempfile import gettempdir

import psutil

_LARGE_FILES_FOLDER = "/var/tmp"  # systems that keep /tmp in memory keep this on a disk
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")

log = logging.getLogger("launcher")


@cache
def temporary_folder() -> str:
    """Return the usual temporary folder, or /var/tmp if files in the usual one would be memory."""
    for folder in (gettempdir(), _LARGE_FILES_FOLDER):
        if os.access(folder, os.W_OK) and not _is_in_memory(Path(folder).resolve()):
            return folder
    log.warning(
        "Warning: %s is in memory, so the images and large bodies that wait there are outside the "
        "budget. Set TMPDIR to a folder on a disk.",
        gettempdir(),
    )
    return gettempdir()


def _is_in_memory(folder: Path) -> bool:
    # Of two mounts at one point, the later hides the earlier.
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    nearest = next((path for path in (folder, *folder.parents) if path in types), None)
    return nearest is not None and types[nearest] in _MEMORY_FILE_SYSTEMS
