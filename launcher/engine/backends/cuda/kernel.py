"""Compile CUDA kernels with NVRTC, cache them on disk, and launch them as MLX operations.

`mx.fast.cuda_kernel` would recompile every kernel at every start, and spend seconds on MLX's own
headers. These kernels need none of those headers, so they go straight to the NVRTC library that MLX
has loaded.
"""

import ctypes
import hashlib
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import mlx.core as mx
import psutil

from launcher import atomic

Dimensions = tuple[int, int, int]

_FOLDER = Path(__file__).parent
_COMPILERS = 8
_WRITING = threading.Lock()


class Kernel:
    """A CUDA kernel, compiled on first use and called like an MLX operation.

    `body` is the kernel's source. It sees each name in `arrays` (inputs, then outputs) as a
    `void*`, and each name in `scalars` as an int. `headers` lists the .cuh files of this folder
    that it needs, without the suffix and separated by spaces.

    In a CUDA graph, an `early` kernel starts while the previous kernel is still running. Each of
    its threads must call `wait_for_inputs()` before it reads anything but weights, writes to global
    memory, or returns. In other kernels that call is inserted at the top.
    """

    def __init__(
        self,
        headers: str,
        arrays: Sequence[str],
        scalars: Sequence[str],
        threads: int,
        body: str,
        shared_bytes: int = 0,
        early: bool = False,
    ) -> None:
        self.headers = tuple(_FOLDER / f"{name}.cuh" for name in headers.split())
        self.threads = threads
        self.shared_bytes = shared_bytes
        parameters = [f"void* {name}" for name in arrays] + [f"int {name}" for name in scalars]
        wait = "" if early else "wait_for_inputs();"
        self.definition = f"entry({', '.join(parameters)}) {{ {wait} {body} }}"
        self._compiled: tuple[str, bytes] | None = None

    def __call__(
        self,
        inputs: Sequence[mx.array],
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[mx.Dtype],
        scalars: Sequence[int],
        blocks: Dimensions,
    ) -> list[mx.array]:
        """Launch a grid of `blocks` thread blocks, and return outputs of `shapes` and `dtypes`."""
        name, binary = self.compiled()
        outputs: list[mx.array] = mx.fast.precompiled_cuda_kernel(
            name=name,
            compiled_source=binary,
            inputs=inputs,
            output_shapes=shapes,
            output_dtypes=dtypes,
            scalars=scalars,
            grid=(blocks[0] * self.threads, blocks[1], blocks[2]),
            threadgroup=(self.threads, 1, 1),
            shared_memory=self.shared_bytes,
            ensure_row_contiguous=True,
        )
        return outputs

    def source(self) -> str:
        """Return the complete CUDA source, with the headers inlined."""
        headers = "".join(path.read_text() for path in (_FOLDER / "primitives.cuh", *self.headers))
        bounds = f"__launch_bounds__({self.threads})"
        return f'{headers}extern "C" __global__ void {bounds} {self.definition}'

    def compiled(self) -> tuple[str, bytes]:
        """Return the entry point's name and the cubin, compiling the kernel if necessary."""
        if self._compiled is None:
            self._compiled = _load_or_compile(self.headers[-1].stem, self.source())
        return self._compiled


def compile_all(kernels: Iterable[Kernel]) -> None:
    """Compile kernels in parallel. Threads are enough, since NVRTC runs without the GIL."""
    architecture()
    with ThreadPoolExecutor(min(_COMPILERS, os.cpu_count() or 1)) as pool:
        list(pool.map(Kernel.compiled, set(kernels)))


def _load_or_compile(label: str, source: str) -> tuple[str, bytes]:
    """Return a kernel's name and cubin, from the disk cache if the cubin is there."""
    identity = f"{mx.__version__} {architecture()} {source}"
    name = f"{label}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    folder = os.environ.get("MLX_PTX_CACHE_DIR")
    path = Path(folder, "launcher", f"{name}.cubin") if folder else None
    if path and path.exists():
        return name, path.read_bytes()
    binary = compile_cubin(f"#define entry {name}\n{source}", architecture())
    if path:
        with _WRITING:  # two kernels with the same source share a path
            atomic.write_bytes(path, binary)
    return name, binary


@cache
def architecture() -> str:
    """Return the GPU's architecture, such as "sm_90"."""
    return str(mx.device_info(mx.gpu)["architecture"])


@cache
def loaded_library(name: str) -> ctypes.CDLL:
    """Open the copy of a shared library that MLX has already loaded into this process."""
    if sys.platform != "linux":
        raise OSError("MLX has CUDA only on Linux")
    paths = (region.path for region in psutil.Process().memory_maps())
    return ctypes.CDLL(next(path for path in paths if Path(path).name.startswith(name)))


def compile_cubin(source: str, architecture: str) -> bytes:
    """Compile CUDA source with NVRTC. Raise RuntimeError with the compiler's log if that fails."""
    nvrtc = loaded_library("libnvrtc.so")
    program = ctypes.c_void_p()
    size = ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    target = "sm_90a" if architecture == "sm_90" else architecture  # with the warpgroup matmuls
    options = (
        f"--gpu-architecture={target}".encode(),
        b"--device-as-default-execution-space",
    )
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 2)(*options))
    output_kind = "ProgramLog" if failed else "CUBIN"
    getattr(nvrtc, f"nvrtcGet{output_kind}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{output_kind}")(program, buffer)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise RuntimeError(
            f"A kernel did not compile: {buffer.value.decode()} "
            "--no-linear-kernels --no-paged-attention runs without them."
        )
    return buffer.raw


def is_bf16(dtype: mx.Dtype) -> str:
    """Return the C++ literal for a kernel's BF16 template argument."""
    return "true" if dtype == mx.bfloat16 else "false"
