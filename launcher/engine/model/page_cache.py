"""Keep the weights' files out of the kernel's page cache, where a GPU needs the same memory."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from launcher.hardware.machine import CPU, Hardware


def competes_with_gpu(hardware: Hardware) -> bool:
    """Tell whether cached pages can fail a GPU's allocation, as they are reported to on GB10.

    On a CPU the kernel reclaims them on demand, and they make the next load faster.
    """
    return hardware.shared and hardware.backend.name != CPU.name


def drop_pages(paths: Iterable[Path]) -> None:
    """Ask the kernel to forget these files' cached pages. macOS has no such call."""
    if not hasattr(os, "posix_fadvise"):
        return
    for path in paths:
        with suppress(OSError), path.open("rb") as file:  # it is only advice
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
