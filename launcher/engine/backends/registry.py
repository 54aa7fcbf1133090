"""The list of backends, and the only way from the rest of the engine to those with kernels."""

import math

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cpu import kernel as cpu_kernel
from launcher.engine.backends.cpu.backend import CpuBackend
from launcher.engine.backends.cuda import context as cuda_context
from launcher.engine.backends.cuda import tensor_reader as cuda_reader
from launcher.engine.backends.cuda.backend import CudaBackend
from launcher.engine.backends.portable.backend import PortableBackend
from launcher.engine.model.backend import Backend, Declined
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.stored_tensors import TensorReader
from launcher.settings.schema import FastPathSettings


def backends_for(fast: FastPathSettings, scratch_bytes: float = math.inf) -> list[Backend]:
    """Return the backends that these settings turn on, in order of preference.

    The portable backend comes last and takes every layer. `scratch_bytes` is the temporary memory
    that it may use to merge weights.
    """
    portable = PortableBackend(fast, scratch_bytes, on_cuda=cuda_context.is_active())
    if fast.linear_kernels or fast.paged_attention:
        return [CudaBackend(fast), portable]
    return [CpuBackend(fast), portable] if fast.cpu_kernels else [portable]


def tensor_reader(fast: FastPathSettings) -> TensorReader | None:
    """Return a faster reader of weights than MLX's, if a backend that is on has one."""
    has_kernels = fast.linear_kernels or fast.paged_attention
    return cuda_reader.read_tensors if has_kernels and cuda_reader.can_run() else None


def load_cpu_kernels(fast: FastPathSettings) -> None:
    """Compile or load the CPU kernels, if they are on. Raise RuntimeError if that fails."""
    if fast.cpu_kernels:
        CpuBackend(fast).load()


def prepare_tower(tower: nn.Module, fast: FastPathSettings) -> None:
    """Put a vision tower on the CPU kernels, if those are on.

    On a GPU it stays on MLX's operations: its matmuls are large and rarely quantized.
    """
    if fast.cpu_kernels:
        CpuBackend(fast).prepare_tower(tower)


def applied_cpu_settings(fast: FastPathSettings, has_matmul_kernels: bool) -> dict[str, object]:
    """Return the values that the CPU kernels really run with, on a platform that has them."""
    if fast.cpu_kernels is None:
        return {}
    num_threads = cpu_kernel.num_threads() if fast.cpu_kernels else None
    is_on = fast.cpu_kernels and has_matmul_kernels
    return {"fast.cpu_kernels": is_on, "fast.cpu_threads": num_threads}


def why_no_kernel(layer: LayerCacheSpec) -> str | None:
    """Return the reason why no kernel supports this layer's cache, or None if one does.

    This needs no GPU, so a plan can be made for another machine.
    """
    store_type = CudaBackend(FastPathSettings()).store_for(layer)
    return store_type.reason if isinstance(store_type, Declined) else None


def why_no_cpu_kernel(layer: LayerCacheSpec) -> str | None:
    """Return the same for the CPU backend. This compiles nothing."""
    store_type = CpuBackend(FastPathSettings()).store_for(layer)
    return store_type.reason if isinstance(store_type, Declined) else None


def sync_device() -> None:
    """Wait for the device, so that what MLX has freed is no longer charged to this process."""
    mx.synchronize()
    if cuda_context.is_active():
        cuda_context.synchronize()
