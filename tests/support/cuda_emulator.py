"""`Kernel.__call__` for a machine with no GPU: the same source, compiled by g++."""

import ctypes
import math
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import mlx.core as mx
import numpy as np

MARGIN = 4096  # elements after each output, which must stay untouched


@cache
def _compile(headers, definition, arrays, scalars):
    arguments = [f"arrays[{i}]" for i in range(arrays)] + [f"scalars[{i}]" for i in range(scalars)]
    includes = "".join(f'#include "{path}"\n' for path in headers)
    source = f"""
        #include "{Path(__file__).with_suffix(".h")}"
        {includes}
        void {definition}
        extern "C" int launch(const int* size, void** arrays, const int* scalars) {{
            return run_grid(size, [&] {{ entry({", ".join(arguments)}); }});
        }}"""
    with TemporaryDirectory() as folder:
        command = ["g++", "-O1", "-w", "-fno-strict-aliasing", "-shared", "-fPIC", "-xc++", "-"]
        subprocess.run([*command, "-o", f"{folder}/kernel.so"], input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so").launch


def _address(array):
    return np.frombuffer(memoryview(array).cast("B"), np.uint8).ctypes.data


def run(kernel, addresses, scalars, blocks):
    waited = _compile(kernel.headers, kernel.definition, len(addresses), len(scalars))(
        (ctypes.c_int * 4)(*blocks, kernel.threads),
        (ctypes.c_void_p * len(addresses))(*addresses),
        (ctypes.c_int * len(scalars))(*scalars),
    )
    assert waited, "a thread of an early kernel did not wait for its inputs"


def launch(kernel, inputs, shapes, dtypes, scalars, blocks):
    # Outputs start as NaN, so that an element that nobody writes is noticed.
    sizes = [math.prod(shape) for shape in shapes]
    outputs = [
        mx.full(size + MARGIN, float("nan") if mx.issubdtype(dtype, mx.floating) else 0, dtype)
        for size, dtype in zip(sizes, dtypes, strict=True)
    ]
    arrays = [mx.contiguous(array) for array in inputs] + outputs
    mx.eval(arrays)
    run(kernel, [_address(array) for array in arrays], scalars, blocks)
    for output, size in zip(outputs, sizes, strict=True):
        margin = output[size:]
        assert (mx.isnan(margin) | (margin == 0)).all(), "a kernel wrote past its output"
    return [out[:n].reshape(shape) for out, n, shape in zip(outputs, sizes, shapes, strict=True)]
