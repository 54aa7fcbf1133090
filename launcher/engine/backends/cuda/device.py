"""Query the GPU properties that the choice of tile shapes depends on."""

import ctypes
from functools import cache
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda import context
from launcher.engine.backends.cuda.kernel import architecture

# Values of the driver's CUdevice_attribute.
_MULTIPROCESSOR_COUNT = 16
_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81
_RESERVED_SHARED_BYTES = 1024  # the driver's own use, for each thread block


class Device(NamedTuple):
    """A GPU's number of multiprocessors (SMs), and the size of their shared memory."""

    multiprocessors: int
    shared_bytes: int  # shared memory per multiprocessor
    has_warpgroups: bool = False  # Hopper's matmul instructions, which later GPUs lack

    def resident_blocks(self, block_bytes: int) -> int:
        """Count the blocks using `block_bytes` of shared memory that fit on one multiprocessor."""
        return self.shared_bytes // (block_bytes + _RESERVED_SHARED_BYTES)


HOPPER = Device(multiprocessors=132, shared_bytes=228 * 1024, has_warpgroups=True)


@cache
def current() -> Device:
    """Return the properties of MLX's GPU. Without a GPU, assume a Hopper."""
    if not (mx.cuda.is_available() and mx.device_count(mx.gpu)):
        return HOPPER
    has_warpgroups = architecture() == "sm_90"  # this also makes MLX start the driver
    return Device(
        _attribute(_MULTIPROCESSOR_COUNT),
        _attribute(_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        has_warpgroups,
    )


def _attribute(attribute_id: int) -> int:
    """Read one CUdevice_attribute of device 0."""
    value = ctypes.c_int()
    status = context.library().cuDeviceGetAttribute(ctypes.byref(value), attribute_id, 0)
    context.check(status, "cuDeviceGetAttribute")
    return value.value
