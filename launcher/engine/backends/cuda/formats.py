"""Describe the weight formats that the matmul kernels can read.

To add a format, write a struct in formats.cuh and an entry in `_MODES`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda.kernel import is_bf16


class _Mode(NamedTuple):
    """What the kernels need to know about one quantization mode."""

    struct: str  # the C++ type in formats.cuh, as a format string
    scale_bytes: int = 1  # the size of one scale
    group_arrays: int = 1  # arrays with an entry per quantization group: scales, and perhaps zeros


# Keyed by MLX's name for the quantization mode. "plain" means unquantized.
_MODES = {
    "plain": _Mode("Plain<{bf16}>", group_arrays=0),
    "affine": _Mode("Affine<{bf16}, {bits}, {group_size}>", scale_bytes=2, group_arrays=2),
    "mxfp4": _Mode("SmallFloat<{bf16}, 4, 32>"),
    "mxfp8": _Mode("SmallFloat<{bf16}, 8, 32>"),
    "nvfp4": _Mode("SmallFloat<{bf16}, 4, 16>"),
}
# A layer's arrays and their C++ element types, in the order of the fields of linear.cuh's `Matrix`.
FIELDS = {
    "weight": "char",
    "scales": "char",
    "biases": "char",
    "bias": "half_bits",
    "global_scale": "float",
}
_MAX_RUN = 32  # the most weights that a lane reads at once; a row's length must be a multiple of it


@dataclass(frozen=True)
class Format:
    """How weights are quantized. `dtype` is that of inputs, outputs and dequantized weights."""

    dtype: mx.Dtype
    mode: str
    bits: int
    group_size: int

    @property
    def struct(self) -> str:
        """The C++ type in formats.cuh that dequantizes this format."""
        return _MODES[self.mode].struct.format(bf16=is_bf16(self.dtype), **vars(self))

    @property
    def scale_bytes(self) -> int:
        return _MODES[self.mode].scale_bytes

    @property
    def group_arrays(self) -> int:
        return _MODES[self.mode].group_arrays

    @property
    def run(self) -> int:
        """The number of consecutive weights that one lane of a warp reads at once."""
        return _MAX_RUN if self.bits < 8 else 128 // self.bits

    @property
    def step(self) -> int:
        """The number of inputs (along K) that a warp multiplies at once."""
        return 4 * self.run


@dataclass(frozen=True)
class Matrix:
    """A layer's weight arrays and their format. `inputs` and `outputs` count features."""

    format: Format
    inputs: int
    outputs: int
    arrays: dict[str, mx.array]

    @classmethod
    def from_layer(cls, layer: nn.Module, dtype: mx.Dtype) -> "Matrix | None":
        """Describe a layer's weights, or return None if no kernel takes them with `dtype` input."""
        arrays = {name: layer[name] for name in FIELDS if layer.get(name) is not None}
        weight = arrays["weight"]
        if "scales" in arrays:
            weight_format = Format(dtype, layer.mode, layer.bits, layer.group_size)
        else:
            weight_format = Format(dtype, "plain", 16, _MAX_RUN)
        num_inputs = weight.shape[-1] * weight.itemsize * 8 // weight_format.bits
        float_dtypes = {
            array.dtype
            for name, array in arrays.items()
            if name != "global_scale" and mx.issubdtype(array.dtype, mx.floating)
        }
        if dtype.size != 2 or float_dtypes - {dtype}:
            return None
        if weight_format.mode not in _MODES or num_inputs % _MAX_RUN:
            return None
        return cls(weight_format, num_inputs, weight.shape[-2], arrays)

    def can_merge_with(self, other: "Matrix") -> bool:
        """Return whether one kernel launch can multiply an input by both matrices."""
        return (self.format, self.inputs) == (other.format, other.inputs)
