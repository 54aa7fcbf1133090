"""The formats of weights. A new one is a struct in formats.cuh, and an entry here."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda.kernel import is_bf16


class _Mode(NamedTuple):
    struct: str
    scale_bytes: int = 1
    group_arrays: int = 1  # scales, and perhaps zeros


# By MLX's name for the mode.
_MODES = {
    "plain": _Mode("Plain<{bf16}>", group_arrays=0),
    "affine": _Mode("Affine<{bf16}, {bits}, {group_size}>", scale_bytes=2, group_arrays=2),
    "mxfp4": _Mode("SmallFloat<{bf16}, 4, 32>"),
    "mxfp8": _Mode("SmallFloat<{bf16}, 8, 32>"),
    "nvfp4": _Mode("SmallFloat<{bf16}, 4, 16>"),
}
# A layer's arrays, in the order of the kernel's `Matrix`, with their types there.
FIELDS = {
    "weight": "char",
    "scales": "char",
    "biases": "char",
    "bias": "half_bits",
    "global_scale": "float",
}
_RUN = 32  # the most weights that a lane reads at once; a row holds whole runs


@dataclass(frozen=True)
class Format:
    """`dtype` is that of the inputs, the outputs and the expanded weights."""

    dtype: mx.Dtype
    mode: str
    bits: int
    group_size: int

    @property
    def struct(self) -> str:
        return _MODES[self.mode].struct.format(bf16=is_bf16(self.dtype), **vars(self))

    @property
    def scale_bytes(self) -> int:
        return _MODES[self.mode].scale_bytes

    @property
    def group_arrays(self) -> int:
        return _MODES[self.mode].group_arrays

    @property
    def run(self) -> int:
        """The weights that a lane reads at once."""
        return _RUN if self.bits < 8 else 128 // self.bits

    @property
    def step(self) -> int:
        """The inputs that a warp takes at once."""
        return 4 * self.run


@dataclass(frozen=True)
class Matrix:
    """A layer's weights, in a form that the kernels can read."""

    format: Format
    inputs: int
    outputs: int
    arrays: dict[str, mx.array]

    @classmethod
    def of(cls, layer: nn.Module, dtype: mx.Dtype) -> "Matrix | None":
        """None unless the kernels can multiply inputs of this type by the layer."""
        arrays = {name: layer[name] for name in FIELDS if layer.get(name) is not None}
        weight = arrays["weight"]
        if "scales" in arrays:
            form = Format(dtype, layer.mode, layer.bits, layer.group_size)
        else:
            form = Format(dtype, "plain", 16, _RUN)
        inputs = weight.shape[-1] * weight.itemsize * 8 // form.bits
        floats = {
            array.dtype
            for name, array in arrays.items()
            if name != "global_scale" and mx.issubdtype(array.dtype, mx.floating)
        }
        if dtype.size != 2 or floats - {dtype} or form.mode not in _MODES or inputs % _RUN:
            return None
        return cls(form, inputs, weight.shape[-2], arrays)

    def joins(self, other: "Matrix") -> bool:
        """Whether one launch can multiply an input by both."""
        return (self.format, self.inputs) == (other.format, other.inputs)
