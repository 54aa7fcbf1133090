"""The sizes of the GPU that tilings depend on."""

import ctypes
from functools import cache
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda.kernel import architecture, loaded_library

# Values of the driver's CUdevice_attribute.
_MULTIPROCESSOR_COUNT = 16
_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81
_RESERVED_SHARED_BYTES = 1024  # that the driver takes for each block


class Device(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # of each multiprocessor

    def resident_blocks(self, block_bytes: int) -> int:
        """Count the blocks with so much shared memory that one multiprocessor can run at once."""
        return self.shared_bytes // (block_bytes + _RESERVED_SHARED_BYTES)


HOPPER = Device(multiprocessors=132, shared_bytes=228 * 1024)


@cache
def current() -> Device:
    """Ask the driver about MLX's GPU. Without a GPU, kernels are generated as for a Hopper."""
    if not (mx.cuda.is_available() and mx.device_count(mx.gpu)):
        return HOPPER
    architecture()  # makes MLX load the driver
    return Device(
        _attribute(_MULTIPROCESSOR_COUNT), _attribute(_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)
    )


def _attribute(number: int) -> int:
    value = ctypes.c_int()
    status = loaded_library("libcuda.so").cuDeviceGetAttribute(ctypes.byref(value), number, 0)
    if status:
        raise RuntimeError(f"The CUDA driver gave error {status} for device attribute {number}.")
    return value.value
