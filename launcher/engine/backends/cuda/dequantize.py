"""Expanding weights to 16-bit floats: a whole matrix for cuBLAS, or an embedding's rows."""

from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda.formats import Format, Matrix
from launcher.engine.backends.cuda.kernel import Kernel

_THREADS = 256


def dequantize(matrix: Matrix, after: mx.array) -> mx.array:
    """Not before `after` is ready, or MLX would hold many expanded matrices at once."""
    return _launch(matrix, after, matrix.outputs, "i")


def embedding_lookup(matrix: Matrix, rows: mx.array) -> mx.array:
    """MLX's own gathers take seconds each to compile. A row past the end gives the last one."""
    width, last = matrix.inputs // matrix.format.run, matrix.outputs - 1
    source = f"size_t(min(((unsigned*)given)[i / {width}], {last}u)) * {width} + i % {width}"
    return _launch(matrix, rows.astype(mx.uint32), rows.size, source).reshape(*rows.shape, -1)


def _launch(matrix: Matrix, given: mx.array, rows: int, source: str) -> mx.array:
    form, runs = matrix.format, rows * matrix.inputs // matrix.format.run
    codes = matrix.arrays["weight"]  # it also stands in for the arrays that a format lacks
    return _kernel(form, source)(
        [given, codes, *(matrix.arrays.get(name, codes) for name in ("scales", "biases"))],
        [(rows, matrix.inputs)],
        [form.dtype],
        [runs],
        (-(-runs // _THREADS), 1, 1),
    )[0]


@cache
def _kernel(form: Format, source: str) -> Kernel:
    body = f"""expand<{form.struct}, {_THREADS}>((char*)codes, (char*)scales, (char*)zeros,
        (uint4*)out, runs, [=](unsigned i) {{ return {source}; }});"""
    arrays = ["given", "codes", "scales", "zeros", "out"]
    return Kernel("formats dequantize", arrays, ["runs"], _THREADS, body)
