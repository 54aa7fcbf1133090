"""Use MLX's CUDA context. This is needed even with the kernels turned off."""

import ctypes
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache

import mlx.core as mx
import numpy as np


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


def is_active() -> bool:
    """Return whether MLX's default device is a CUDA GPU."""
    return bool(mx.cuda.is_available() and mx.default_device() == mx.gpu)


def synchronize() -> None:
    """Wait for every stream of the context, which makes the driver release freed memory.

    MLX frees buffers on a stream that it never waits for, and the driver's pool keeps that memory
    until the whole context is synchronized.
    """
    library().cuCtxSynchronize()


def page_locked_buffer(num_bytes: int) -> np.ndarray:
    """Return host memory that the GPU reads directly. It is freed with its last view."""
    address = c_void_p()
    _call("cuMemHostAlloc", byref(address), c_size_t(num_bytes), 0)
    memory = (ctypes.c_uint8 * num_bytes).from_address(address.value or 0)
    weakref.finalize(memory, _call, "cuMemFreeHost", address).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)


def copy_to_device(data: np.ndarray, address: int) -> None:
    """Copy host bytes to device memory that no queued work uses, and wait until they are there.

    `mx.array` would copy them into managed memory, whose pages then fault one by one on the GPU.
    """
    _call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(data.ctypes.data), c_size_t(data.nbytes))
    # That call may return while the last piece is in transit, on a stream that MLX never waits for.
    _call("cuStreamSynchronize", None)


@cache
def library() -> ctypes.CDLL:
    """Return the CUDA driver."""
    return ctypes.CDLL("libcuda.so.1")


@cache
def _primary_context() -> c_void_p:
    """Return the context that MLX uses, which is the primary one of device 0."""
    handle = c_void_p()
    check(library().cuDevicePrimaryCtxRetain(byref(handle), 0), "cuDevicePrimaryCtxRetain")
    return handle


def _call(name: str, *arguments: object) -> None:
    """Call a driver function in MLX's context, from any thread."""
    driver = library()
    check(driver.cuCtxSetCurrent(_primary_context()) or getattr(driver, name)(*arguments), name)


def check(status: int, name: str) -> None:
    """Raise DriverError if the driver's function `name` has returned a failure."""
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise DriverError(f"{name} failed: {(text.value or b'unknown error').decode()}")
