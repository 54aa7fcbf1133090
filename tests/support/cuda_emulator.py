"""`launcher.engine.cuda.kernel.build` for a machine with no GPU: the same source, run by g++."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import mlx.core as mx
import numpy as np

from launcher.engine.cuda import kernel

_TYPES = {mx.int32: "int", mx.uint32: "unsigned", mx.int64: "long long"}


@cache
def _compile(header, declarations, body):
    source = f"""
        #include "{Path(__file__).with_suffix(".h")}"
        #include "{Path(kernel.__file__).with_name(header + ".cuh")}"
        extern "C" void launch(const int* size, void** arrays, const int* shapes) {{
            {declarations} run_grid(size, [&] {{ {body} }});
        }}"""
    with TemporaryDirectory() as folder:
        command = ["g++", "-O1", "-w", "-fno-strict-aliasing", "-shared", "-fPIC", "-xc++", "-"]
        subprocess.run([*command, "-o", f"{folder}/kernel.so"], input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so").launch


def _address(array):
    return np.frombuffer(memoryview(array).cast("B"), np.uint8).ctypes.data


def build(header, input_names, output_names, body):
    def launch(inputs, output_shapes, output_dtypes, grid, threadgroup):
        assert len(inputs) == len(input_names)
        # Outputs start as NaN, so that an element that nobody writes is noticed.
        outputs = [
            mx.full(shape, float("nan") if mx.issubdtype(dtype, mx.floating) else 0, dtype)
            for shape, dtype in zip(output_shapes, output_dtypes, strict=True)
        ]
        arrays = [mx.contiguous(array) for array in inputs] + outputs
        mx.eval(arrays)
        declarations = ""
        for i, (name, array) in enumerate(zip([*input_names, *output_names], arrays, strict=True)):
            declarations += f"auto* {name} = ({_TYPES.get(array.dtype, 'half_bits')}*)arrays[{i}];"
            declarations += (
                f"int {name}_ndim = shapes[{8 * i}]; auto* {name}_shape = shapes + {8 * i + 1};"
            )
        shapes = [n for a in arrays for n in (a.ndim, *a.shape, *[0] * (7 - a.ndim))]
        _compile(header, declarations, body)(
            (ctypes.c_int * 4)(grid[0] // threadgroup[0], *grid[1:], threadgroup[0]),
            (ctypes.c_void_p * len(arrays))(*map(_address, arrays)),
            (ctypes.c_int * len(shapes))(*shapes),
        )
        return outputs

    return launch
