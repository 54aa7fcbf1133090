"""Use MLX's CUDA context. This is needed even with the kernels turned off."""

import ctypes

import mlx.core as mx
import numpy as np


def is_active() -> bool:
    """Return whether MLX's default device is a CUDA GPU."""
    return bool(mx.cuda.is_available() and mx.default_device() == mx.gpu)


def synchronize() -> None:
    """Wait for every stream of the context, which makes the driver release freed memory.

    MLX frees buffers on a stream that it never waits for, and the driver's pool keeps that memory
    until the whole context is synchronized.
    """
    ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()


def copy_to_device(data: np.ndarray, address: int) -> None:
    """Copy host bytes to device memory that no queued work uses, and wait until they are there.

    `mx.array` would copy them into managed memory, whose pages then fault one by one on the GPU.
    """
    driver = ctypes.CDLL("libcuda.so.1")
    source = ctypes.c_void_p(data.ctypes.data)
    status = driver.cuMemcpyHtoD_v2(ctypes.c_uint64(address), source, ctypes.c_size_t(data.nbytes))
    # That call may return while the last piece is in transit, on a stream that MLX never waits for.
    if status := status or driver.cuStreamSynchronize(None):
        raise RuntimeError(f"The CUDA driver gave error {status} for a copy to the device.")
