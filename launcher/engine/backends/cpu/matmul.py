"""Multiply by the weights of linear layers, or of experts, with the kernel in matmul.h."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.activations import ACTIVATIONS, GatedActivation
from launcher.engine.backends.cpu.kernel import FLOAT_TYPES, Kernel
from launcher.engine.model.backend import Declined

MAX_MATRICES = 4  # in one call

_FIELDS = ("weight", "scales", "biases", "bias")
_BITS = (0, 1, 2, 3, 4, 5, 6, 8)
_GROUP_SIZES = (0, 32, 64, 128)
_ACTIVATION_NUMBERS = {
    None: 0,
    ACTIVATIONS["swiglu"]: 1,
    ACTIVATIONS["geglu"]: 2,
    ACTIVATIONS["clamped_swiglu"]: 3,
}
_INPUT_GROUP_BYTES = 16  # the size of `InputGroup` in quantized.h
_LINE_BYTES = 64


class Format(NamedTuple):
    """How a matrix is stored. Matrices of one format can share a call."""

    bits: int  # 0 if it is not quantized
    group_size: int
    is_mxfp4: bool
    dtype: mx.Dtype | None  # of its floating-point arrays, if it has any
    inputs: int
    num_experts: int


@dataclass(frozen=True)
class Matrix:
    """A layer's weights. `arrays` has an entry for each of `_FIELDS`."""

    format: Format
    outputs: int
    arrays: tuple[mx.array | None, ...]

    @classmethod
    def from_layer(cls, layer: nn.Module) -> "Matrix | Declined":
        """Describe a layer's weights, or say why the kernel cannot multiply by them."""
        weight, scales, *_ = arrays = tuple(layer.get(name) for name in _FIELDS)
        bits, group_size, mode = 0, 0, "plain"
        if scales is not None:
            bits, group_size, mode = layer.bits, layer.group_size, layer.mode
        if mode not in ("plain", "affine", "mxfp4"):
            return Declined(f"there is no kernel for {mode}")
        if bits not in _BITS or group_size not in _GROUP_SIZES:
            return Declined(f"there is no kernel for {bits} bits in groups of {group_size}")
        present = [array for array in arrays if array is not None]
        dtypes = {array.dtype for array in present if mx.issubdtype(array.dtype, mx.floating)}
        if len(dtypes) > 1 or not dtypes <= FLOAT_TYPES.keys():
            return Declined("their arrays are of mixed types")
        inputs = weight.shape[-1] * 32 // bits if bits else weight.shape[-1]
        num_experts = math.prod(weight.shape[:-2])
        dtype = next(iter(dtypes), None)
        matrix_format = Format(bits, group_size, mode == "mxfp4", dtype, inputs, num_experts)
        return cls(matrix_format, weight.shape[-2], arrays)


class Matmul:
    """Multiplies one input by matrices of one format, and returns an output for each.

    With an `activation`, the matrices are a gate and an up projection, and there is one output.
    """

    def __init__(
        self, matrices: Sequence[Matrix], activation: GatedActivation | None = None
    ) -> None:
        self.matrices = matrices
        self.activation = activation
        self.format = matrices[0].format
        widths = tuple(matrix.outputs for matrix in matrices[: 1 if activation else None])
        self.signature = self.format, widths, _ACTIVATION_NUMBERS[activation]
        arrays = [array for matrix in matrices for array in matrix.arrays]
        self._arrays = arrays + [None] * (MAX_MATRICES * len(_FIELDS) - len(arrays))

    def accepts(self, x: mx.array) -> bool:
        return x.dtype in FLOAT_TYPES and x.shape[-1] == self.format.inputs and x.size > 0

    def __call__(self, x: mx.array, experts: mx.array | None = None) -> list[mx.array]:
        """Multiply each row of `x`, or with `experts`, multiply it by each expert that it chose.

        Then the outputs have a row for each entry of `experts`, and equally many consecutive
        entries belong to each row of `x`.
        """
        shape = x.shape
        if experts is None:
            kernel = _kernel(self.signature, shape, x.dtype, shape[:-1])
        else:
            kernel = _kernel(self.signature, shape, x.dtype, experts.shape)
            experts = experts.astype(mx.uint32)
        return kernel(x, experts, *self._arrays)


@lru_cache(maxsize=1024)
def _kernel(
    signature: tuple[Format, tuple[int, ...], int],
    input_shape: tuple[int, ...],
    input_dtype: mx.Dtype,
    rows_shape: tuple[int, ...],
) -> Kernel:
    (bits, group_size, is_mxfp4, dtype, inputs, num_experts), widths, activation = signature
    dtype = dtype or input_dtype
    output_dtype = dtype if dtype == input_dtype else mx.float32
    input_bytes = inputs + inputs // group_size * _INPUT_GROUP_BYTES if bits else 4 * inputs
    # An odd number of cache lines keeps the rows of a tile in different sets of the L1 cache.
    input_bytes = (-(-input_bytes // _LINE_BYTES) | 1) * _LINE_BYTES
    num_inputs = math.prod(input_shape[:-1])
    scalars = [
        *(bits, group_size, is_mxfp4, FLOAT_TYPES[dtype], inputs, num_experts, activation),
        *(*widths, *[0] * (MAX_MATRICES - len(widths))),
        *(FLOAT_TYPES[input_dtype], FLOAT_TYPES[output_dtype]),
        *(num_inputs, math.prod(rows_shape), input_bytes),
    ]
    outputs = [((*rows_shape, width), output_dtype) for width in widths]
    return Kernel("matmul", scalars, outputs, num_inputs * input_bytes)
