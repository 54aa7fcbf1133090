"""Our CUDA kernels: compiled once, kept on disk, and launched as MLX operations.

`mx.fast.cuda_kernel` would compile each of them again at every start, behind seconds of MLX's own
headers. These need no header, so they go straight to the NVRTC that MLX has loaded.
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
    """`body` sees each of `arrays` (inputs, then outputs) as a `void*`, and `scalars` as ints.

    `headers` names .cuh files of this folder, with spaces between. In a replayed step an `early`
    kernel starts while the one before it still runs. Each of its threads must then call
    `wait_for_inputs()` before it reads anything but weights, writes to global memory, or returns.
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
        self.threads, self.shared_bytes = threads, shared_bytes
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
        headers = "".join(path.read_text() for path in (_FOLDER / "primitives.cuh", *self.headers))
        bounds = f"__launch_bounds__({self.threads})"
        return f'{headers}extern "C" __global__ void {bounds} {self.definition}'

    def compiled(self) -> tuple[str, bytes]:
        """The entry point's name, and the cubin."""
        if self._compiled is None:
            self._compiled = _load_or_compile(self.headers[-1].stem, self.source())
        return self._compiled


def compile_all(kernels: Iterable[Kernel]) -> None:
    """Side by side: NVRTC runs without the interpreter's lock."""
    architecture()
    with ThreadPoolExecutor(min(_COMPILERS, os.cpu_count() or 1)) as pool:
        list(pool.map(Kernel.compiled, set(kernels)))


def _load_or_compile(label: str, source: str) -> tuple[str, bytes]:
    identity = f"{mx.__version__} {architecture()} {source}"
    name = f"{label}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    folder = os.environ.get("MLX_PTX_CACHE_DIR")
    path = Path(folder, "launcher", f"{name}.cubin") if folder else None
    if path and path.exists():
        return name, path.read_bytes()
    binary = compile_cubin(f"#define entry {name}\n{source}", architecture())
    if path:
        with _WRITING:  # two kernels may have the same source
            atomic.write_bytes(path, binary)
    return name, binary


@cache
def architecture() -> str:
    return str(mx.device_info(mx.gpu)["architecture"])


@cache
def loaded_library(name: str) -> ctypes.CDLL:
    """The copy of a shared library that MLX uses."""
    if sys.platform != "linux":
        raise OSError("MLX has CUDA only on Linux")
    paths = (region.path for region in psutil.Process().memory_maps())
    return ctypes.CDLL(next(path for path in paths if Path(path).name.startswith(name)))


def compile_cubin(source: str, architecture: str) -> bytes:
    nvrtc = loaded_library("libnvrtc.so")
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    options = (
        f"--gpu-architecture={architecture}".encode(),
        b"--device-as-default-execution-space",
    )
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 2)(*options))
    result = "ProgramLog" if failed else "CUBIN"
    getattr(nvrtc, f"nvrtcGet{result}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{result}")(program, buffer)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise RuntimeError(
            f"A kernel did not compile: {buffer.value.decode()} "
            "--no-linear-kernels --no-paged-attention runs without them."
        )
    return buffer.raw


def is_bf16(dtype: mx.Dtype) -> str:
    return "true" if dtype == mx.bfloat16 else "false"
