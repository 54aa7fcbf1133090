"""Query and synchronize MLX's CUDA context. This is needed even with the kernels turned off."""

import ctypes

import mlx.core as mx


def is_active() -> bool:
    """Return whether MLX's default device is a CUDA GPU."""
    return bool(mx.cuda.is_available() and mx.default_device() == mx.gpu)


def synchronize() -> None:
    """Wait for every stream of the context, which makes the driver release freed memory.

    MLX frees buffers on a stream that it never waits for, and the driver's pool keeps that memory
    until the whole context is synchronized.
    """
    ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()
