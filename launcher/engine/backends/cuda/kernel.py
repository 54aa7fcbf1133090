"""Our CUDA kernels: compiled once, kept on disk, and launched as MLX operations.

`mx.fast.cuda_kernel` would compile each of them again at every start, behind seconds of MLX's own
headers. These need no header, so they go straight to the NVRTC that MLX has loaded.
"""

import ctypes
import hashlib
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import psutil

from launcher import atomic

Dimensions = tuple[int, int, int]


class Kernel:
    """`body` sees each of `arrays` (inputs, then outputs) as a `void*`, and `scalars` as ints."""

    def __init__(
        self, header: str, arrays: Sequence[str], scalars: Sequence[str], threads: int, body: str
    ) -> None:
        self.header, self.threads = Path(__file__).with_name(f"{header}.cuh"), threads
        parameters = [f"void* {name}" for name in arrays] + [f"int {name}" for name in scalars]
        self.definition = f"entry({', '.join(parameters)}) {{ {body} }}"

    def __call__(
        self,
        inputs: Sequence[mx.array],
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[mx.Dtype],
        scalars: Sequence[int],
        blocks: Dimensions,
    ) -> list[mx.array]:
        name, binary = self._compiled
        outputs: list[mx.array] = mx.fast.precompiled_cuda_kernel(
            name=name,
            compiled_source=binary,
            inputs=inputs,
            output_shapes=shapes,
            output_dtypes=dtypes,
            scalars=scalars,
            grid=(blocks[0] * self.threads, blocks[1], blocks[2]),
            threadgroup=(self.threads, 1, 1),
            ensure_row_contiguous=True,
        )
        return outputs

    @cached_property
    def _compiled(self) -> tuple[str, bytes]:
        headers = self.header.with_name("primitives.cuh").read_text() + self.header.read_text()
        architecture = mx.device_info(mx.gpu)["architecture"]
        identity = f"{mx.__version__} {architecture} {headers} {self.threads} {self.definition}"
        name = f"{self.header.stem}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        folder = os.environ.get("MLX_PTX_CACHE_DIR")
        path = Path(folder, "launcher", f"{name}.cubin") if folder else None
        if path and path.exists():
            return name, path.read_bytes()
        entry = f'extern "C" __global__ void __launch_bounds__({self.threads}) {self.definition}'
        binary = compile_cubin(f"#define entry {name}\n{headers}{entry}", architecture)
        if path:
            atomic.write_bytes(path, binary)
        return name, binary


def compile_cubin(source: str, architecture: str) -> bytes:
    paths = (region.path for region in psutil.Process().memory_maps())
    nvrtc = ctypes.CDLL(next(path for path in paths if "libnvrtc.so" in path))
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
