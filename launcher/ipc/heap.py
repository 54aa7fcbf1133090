"""Make glibc return freed memory to the system, so that it leaves the footprint."""

import ctypes

_M_MMAP_THRESHOLD = -3
_MMAP_FROM_BYTES = 64 * 1024


def return_freed_memory() -> None:
    """Make malloc use mmap for every large block, so that freeing the block returns its memory.

    By default glibc raises that threshold as it runs, up to 32 MiB, and freed blocks below the
    threshold stay in the RSS. Without glibc this does nothing.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MMAP_FROM_BYTES)


def trim_heap() -> None:
    """Return the heap's free pages to the system. Without glibc this does nothing."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
