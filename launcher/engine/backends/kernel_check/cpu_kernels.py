"""Check the CPU backend's matmuls against NumPy, and its small operations against MLX's own.

MLX's matmuls on CPU are too slow to be the reference for whole layers. So each kind of matmul runs
on random rows, and its last outputs are compared.
"""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.backends.cpu.dense_attention import dense_attention
from launcher.engine.backends.cpu.linear import matmuls_in
from launcher.engine.backends.cpu.matmul import Matmul, Matrix
from launcher.engine.backends.cpu.operations import REPLACEMENTS
from launcher.engine.backends.kernel_check.error_report import (
    CheckedOp,
    ErrorReport,
    Floats,
    attribute_failure,
    to_host,
)
from launcher.engine.backends.pattern_match import random_values

BUILD = CheckedOp("fast.cpu_kernels", "building the CPU kernels")

_NUM_OUTPUTS = 40  # more than one panel
_ROW_COUNTS = (1, 15)  # 15 rows take tiles of several sizes
_ROPE = {"traditional": False, "base": 1e4, "scale": 1.0, "offset": 7}
_ARGUMENTS = {
    "rms_norm": ((None, 1e-5), {}),
    "layer_norm": ((None, None, 1e-5), {}),
    "rope": ((32,), _ROPE),
}


def compare(model: nn.Module, dtype: mx.Dtype, report: ErrorReport) -> None:
    """Compare one matmul of each format and shape, and each of the small operations."""
    samples = {matmul.signature: (path, matmul) for path, matmul in matmuls_in(model)}
    for path, matmul in samples.values():
        for num_rows in _ROW_COUNTS:
            _compare_matmul(CheckedOp(BUILD.key, path, num_rows), matmul, num_rows, dtype, report)
    x = mx.array(random_values(0, 2, 3, 5, 40)).astype(dtype)
    for _, name, stock, replacement in REPLACEMENTS:
        args, options = _ARGUMENTS.get(name, ((), {}))
        op = CheckedOp(BUILD.key, name)
        with attribute_failure(op):
            actual = to_host(replacement(x, *args, **options))
        report.add(op, actual, to_host(stock(x, *args, **options)))


def compare_dense_attention(dtype: mx.Dtype, report: ErrorReport) -> None:
    """Compare the attention of pooling models, on padded texts and on causal ones."""
    stock = mx.fast.scaled_dot_product_attention
    inputs = [mx.array(random_values(seed, 2, 2, 70, 32)).astype(dtype) for seed in range(3)]
    is_token = mx.arange(70) < mx.array([70, 9]).reshape(2, 1, 1, 1)
    for mask in (is_token, "causal"):
        op = CheckedOp(BUILD.key, "attention", isinstance(mask, str))
        with attribute_failure(op):
            actual = to_host(dense_attention(stock, *inputs, scale=0.2, mask=mask))
        widened = [array.astype(mx.float32) for array in inputs]
        report.add(op, actual, to_host(stock(*widened, scale=0.2, mask=mask)))


def _compare_matmul(
    op: CheckedOp, matmul: Matmul, num_rows: int, dtype: mx.Dtype, report: ErrorReport
) -> None:
    x = mx.array(random_values(num_rows, num_rows, matmul.format.inputs)).astype(dtype)
    last_expert = matmul.format.num_experts - 1
    experts = np.arange(num_rows) % 2 * last_expert
    with attribute_failure(op):
        outputs = matmul(x, mx.array(experts) if last_expert else None)
        actual = [to_host(output[:, -_NUM_OUTPUTS:]) for output in outputs]
    expected = list(map(partial(_last_outputs, to_host(x), experts), matmul.matrices))
    if matmul.activation:
        expected = [matmul.activation.reference(*expected)]
    for pair in zip(actual, expected, strict=True):
        report.add(op, *pair)


def _last_outputs(x: Floats, experts: np.ndarray, matrix: Matrix) -> Floats:
    """Multiply each row by the last rows of its expert's matrix, dequantized by MLX."""
    bits, group_size, is_mxfp4, *_ = matrix.format
    y = np.zeros((len(x), min(matrix.outputs, _NUM_OUTPUTS)), np.float32)
    for expert in set(experts.tolist()):
        end = (expert + 1) * matrix.outputs
        num_rows = matrix.format.num_experts * matrix.outputs
        weight, scales, biases, bias = (
            None if array is None else array.reshape(num_rows, -1)[end - y.shape[1] : end]
            for array in matrix.arrays
        )
        if bits:
            mode = "mxfp4" if is_mxfp4 else "affine"
            weight = mx.dequantize(weight, scales, biases, group_size, bits, mode)
        rows = experts == expert
        y[rows] = np.einsum("rk,nk->rn", x[rows], to_host(weight))
        y[rows] += 0 if bias is None else to_host(bias).T
    return y
