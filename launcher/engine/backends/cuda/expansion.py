"""Expanding a quantized matrix for cuBLAS, which is faster than our products on many rows."""

from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda.formats import Format, Matrix
from launcher.engine.backends.cuda.kernel import Kernel

_THREADS = 256


def expand(matrix: Matrix, after: mx.array) -> mx.array:
    """Not before `after` is ready, or MLX would hold many expanded matrices at once."""
    form, arrays = matrix.format, matrix.arrays
    runs = matrix.outputs * matrix.inputs // form.run
    return _kernel(form)(
        [after, arrays["weight"], arrays["scales"], arrays.get("biases", arrays["scales"])],
        [(matrix.outputs, matrix.inputs)],
        [form.dtype],
        [runs],
        (-(-runs // _THREADS), 1, 1),
    )[0]


@cache
def _kernel(form: Format) -> Kernel:
    body = f"""expand<{form.struct}, {_THREADS}>(
        (char*)codes, (char*)scales, (char*)zeros, (uint4*)out, runs);"""
    arrays = ["after", "codes", "scales", "zeros", "out"]
    return Kernel("formats expansion", arrays, ["runs"], _THREADS, body)
