"""Making glibc give freed memory back, so that it leaves the footprint."""

import ctypes

_M_MMAP_THRESHOLD = -3
_MMAP_FROM_BYTES = 64 * 1024


def return_freed_memory() -> None:
    """glibc otherwise learns to keep freed blocks of up to 32 MiB, and they stay in the RSS."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MMAP_FROM_BYTES)


def trim_heap() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
