"""Release the all-reduce buffers of MLX's ring, which it zero-fills and a pipeline never uses."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.planning.cluster.links import RING_BYTES
from launcher.settings.sizes import MIB

_M_MMAP_MAX = -4  # an option of mallopt
_DEFAULT_MMAP_MAX = 65536


@contextmanager
def returning_buffers() -> Iterator[None]:
    """Wrap the opening of a ring, and return its buffers' pages to the system. This needs glibc.

    With malloc's mmap turned off, the buffers extend the heap, which reveals their address. Only
    pages of zeros are dropped, and those still read as zeros afterwards.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallopt"):
        yield
        return
    libc.sbrk.restype = ctypes.c_size_t
    libc.sbrk.argtypes = [ctypes.c_ssize_t]
    libc.malloc_trim(0)
    libc.mallopt(_M_MMAP_MAX, 0)
    old_heap_end = libc.sbrk(0)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    new_heap_end = libc.sbrk(0)
    if abs(new_heap_end - old_heap_end - RING_BYTES) < MIB:
        for start in range(old_heap_end // MIB * MIB + MIB, new_heap_end - 2 * MIB, MIB):
            if ctypes.string_at(start, MIB) == bytes(MIB):
                libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(MIB), mmap.MADV_DONTNEED)
