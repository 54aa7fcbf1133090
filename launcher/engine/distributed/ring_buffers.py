"""Giving back the ring's buffers for sums, which it fills with zeros and a pipeline never uses."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.planning.cluster.links import RING_BYTES
from launcher.settings.sizes import MIB

_M_MMAP_MAX, _USUAL_MMAP_MAX = -4, 65536


@contextmanager
def returning_buffers() -> Iterator[None]:
    """Around the opening of a ring, under glibc.

    With mmap off they lengthen the heap, which shows where they are. Only pages of zeros are
    dropped, and those read the same afterwards.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallopt"):
        yield
        return
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    libc.malloc_trim(0)
    libc.mallopt(_M_MMAP_MAX, 0)
    before = libc.sbrk(0)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
    if abs((after := libc.sbrk(0)) - before - RING_BYTES) < MIB:
        for start in range(before // MIB * MIB + MIB, after - 2 * MIB, MIB):
            if ctypes.string_at(start, MIB) == bytes(MIB):
                libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(MIB), mmap.MADV_DONTNEED)
