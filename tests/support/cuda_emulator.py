"""Run the CUDA kernels and graphs without a GPU, by compiling the same source with g++."""

import ctypes
import hashlib
import inspect
import math
import os
import subprocess
import threading
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np

from launcher.atomic import write_text
from launcher.engine.backends.cuda import context
from launcher.engine.backends.cuda.graph import driver
from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.backends.kernel_check import long_passes, row_counts

MARGIN = 4096  # elements after each output, which must stay untouched
# Fortified builds refuse a longjmp to another stack.
_COMPILER = ["g++", "-O1", "-w", "-fno-strict-aliasing", "-fPIC", "-U_FORTIFY_SOURCE"]
_BUILDS = Path(__file__).parents[2] / ".pytest_cache" / "emulator"
_KERNEL_HEADERS = sorted(Path(inspect.getfile(Kernel)).parent.rglob("*.cuh"))


def install(patch):
    """Replace kernel launches and the graph driver. `patch` works like `setattr`."""
    patch(Kernel, "__call__", launch)
    patch(driver, "Graph", Graph)
    patch(driver, "upload", upload)
    patch(context, "copy_to_device", upload)
    patch(context, "page_locked_buffer", lambda num_bytes: np.empty(num_bytes, np.uint8))
    patch(driver, "download", download)
    patch(driver, "Event", Event)
    patch(mx, "argpartition", lambda a, kth, axis=-1: mx.argsort(a, axis))  # as MLX does on CUDA
    # These parts of the start-up check take seconds here, so only their own tests put them back.
    patch(row_counts, "check", lambda *_: None)
    patch(long_passes, "check", lambda *_: None)


def _build(source, suffix, options, headers):
    """Compile `source` unless an earlier run has, and return the path of the result.

    Builds are named for the hash of all that went into them, and every process shares them.
    """
    ingredients = [*_COMPILER, *options, source, *(Path(path).read_text() for path in headers)]
    path = _BUILDS / (hashlib.sha256("\0".join(ingredients).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        source_path = path.with_suffix("")
        write_text(source_path, source)
        subprocess.run([*_COMPILER, *options, source_path, "-o", unfinished], check=True)
        unfinished.replace(path)
    return path


@cache
def _precompiled_header():
    """Precompile the emulator's header, which is most of each kernel's source.

    Return the path to include. g++ finds the compiled header by adding ".gch" to that path.
    """
    source = Path(__file__).with_suffix(".h").read_text()
    return _build(source, ".h.gch", ["-xc++-header"], []).with_suffix("")


@cache
def _compile(headers, definition, num_arrays, num_scalars):
    """Compile a kernel to a shared library, and return the function that runs its grid."""
    emulator = _precompiled_header()
    arguments = [f"arrays[{i}]" for i in range(num_arrays)] + [
        f"scalars[{i}]" for i in range(num_scalars)
    ]
    includes = "".join(f'#include "{path}"\n' for path in (emulator, *headers))
    source = f"""{includes}
        void {definition}
        extern "C" int launch(const int* size, void** arrays, const int* scalars) {{
            return run_grid(size, [&] {{ entry({", ".join(arguments)}); }});
        }}"""
    return ctypes.CDLL(_build(source, ".cpp.so", ["-shared", "-xc++"], _KERNEL_HEADERS)).launch


def _address(array):
    return np.frombuffer(memoryview(array).cast("B"), np.uint8).ctypes.data


def run(kernel, addresses, scalars, blocks):
    """Run a kernel on raw addresses."""
    waited = _compile(kernel.headers, kernel.definition, len(addresses), len(scalars))(
        (ctypes.c_int * 4)(*blocks, kernel.threads),
        (ctypes.c_void_p * len(addresses))(*addresses),
        (ctypes.c_int * len(scalars))(*scalars),
    )
    assert waited, "a thread of an early kernel did not wait for its inputs"


def launch(kernel, inputs, shapes, dtypes, scalars, blocks):
    """Stand in for `Kernel.__call__`, and check that nothing is written past an output."""
    # Outputs start as NaN, so that an element that nobody writes is noticed.
    sizes = [math.prod(shape) for shape in shapes]
    outputs = [
        mx.full(size + MARGIN, float("nan") if mx.issubdtype(dtype, mx.floating) else 0, dtype)
        for size, dtype in zip(sizes, dtypes, strict=True)
    ]
    arrays = [a if memoryview(a).c_contiguous else mx.contiguous(a) for a in inputs] + outputs
    mx.eval(arrays)
    run(kernel, [_address(array) for array in arrays], scalars, blocks)
    for output, size in zip(outputs, sizes, strict=True):
        margin = output[size:]
        assert (mx.isnan(margin) | (margin == 0)).all(), "a kernel wrote past its output"
    return [
        output[:size].reshape(shape)
        for output, size, shape in zip(outputs, sizes, shapes, strict=True)
    ]


class Graph:
    """Stands in for `driver.Graph`, running the kernels one after another."""

    def __init__(self, nodes):
        self.nodes = nodes

    def launch(self):
        for node in self.nodes:
            run(*node)


class Event:
    """Stands in for `driver.Event`. A kernel has finished by the time that its launch returns."""

    def record(self):
        pass

    def wait(self):
        pass


def download(address, nbytes):
    mx.synchronize()
    return np.frombuffer(ctypes.string_at(address, nbytes), np.uint8)


def upload(table, address):
    ctypes.memmove(address, table.tobytes(), table.nbytes)
