"""Keep the weights' files out of the kernel's page cache, where a GPU needs the same memory."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from launcher.hardware.machine import CPU, Hardware


def competes_with_gpu(hardware: Hardware) -> bool:
    """Return whether the page cache can make a GPU's allocation fail, as is reported on GB10.

    Without a GPU, the kernel reclaims cached pages on demand, and they speed up the next load.
    """
    return hardware.shared and hardware.backend.name != CPU.name


def drop_pages(paths: Iterable[Path]) -> None:
    """Ask the kernel to forget these files' cached pages. macOS has no such call."""
    if sys.platform != "linux":
        return
    for path in paths:
        with suppress(OSError), path.open("rb") as file:  # a failure is harmless
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
