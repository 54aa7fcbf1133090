"""Dequantize weights to 16-bit floats: a whole matrix for cuBLAS, or rows of an embedding."""

from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda.formats import Format, Matrix
from launcher.engine.backends.cuda.kernel import Kernel

_THREADS = 256


def dequantize(matrix: Matrix, after: mx.array) -> mx.array:
    """Dequantize a whole matrix, once the array `after` has been computed.

    Without that dependency, MLX would hold many layers' dequantized matrices at once.
    """
    return _launch(matrix, after, matrix.outputs, "i")


def embedding_lookup(matrix: Matrix, token_ids: mx.array) -> mx.array:
    """Return the dequantized embedding of each token. An id past the end gives the last row.

    This replaces MLX's gathers, which take seconds each to compile.
    """
    runs_per_row = matrix.inputs // matrix.format.run
    last_row = matrix.outputs - 1
    source_row = f"size_t(min(((unsigned*)given)[i / {runs_per_row}], {last_row}u))"
    source_run = f"{source_row} * {runs_per_row} + i % {runs_per_row}"
    embeddings = _launch(matrix, token_ids.astype(mx.uint32), token_ids.size, source_run)
    return embeddings.reshape(*token_ids.shape, -1)


def _launch(matrix: Matrix, extra_input: mx.array, num_rows: int, source_run: str) -> mx.array:
    """Dequantize `num_rows` rows.

    `source_run` is a C++ expression for the matrix's run that becomes run `i` of the result. The
    expression can read `extra_input` by the name `given`.
    """
    weight_format = matrix.format
    num_runs = num_rows * matrix.inputs // matrix.format.run
    codes = matrix.arrays["weight"]  # also a placeholder for scales or biases that a format lacks
    return _kernel(weight_format, source_run)(
        [extra_input, codes, *(matrix.arrays.get(name, codes) for name in ("scales", "biases"))],
        [(num_rows, matrix.inputs)],
        [weight_format.dtype],
        [num_runs],
        (-(-num_runs // _THREADS), 1, 1),
    )[0]


@cache
def _kernel(weight_format: Format, source_run: str) -> Kernel:
    body = f"""expand<{weight_format.struct}, {_THREADS}>((char*)codes, (char*)scales, (char*)zeros,
        (uint4*)out, runs, [=](unsigned i) {{ return {source_run}; }});"""
    arrays = ["given", "codes", "scales", "zeros", "out"]
    return Kernel("formats dequantize", arrays, ["runs"], _THREADS, body)
