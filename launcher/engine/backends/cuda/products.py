"""Matrix products for few rows, generated around `product` in linear.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda.kernel import Kernel, is_bf16

MAX_ROWS = 128  # above this, expanding the weights once for cuBLAS is faster
_EXPERT_ROWS = 16  # rows of one expert that a block takes

# What is done with the sums: each matrix's go to an output of its own, or are added to a residual,
# or the first matrix's gate the second's.
Ending = Literal["plain", "residual", "swiglu"]


@dataclass(frozen=True)
class Format:
    dtype: mx.Dtype
    bits: int
    group_size: int
    inputs: int


@dataclass(frozen=True)
class Matrix:
    """A layer's weights, in a form that the kernel can read."""

    format: Format
    outputs: int
    has_bias: bool
    arrays: tuple[mx.array, ...]

    @classmethod
    def of(cls, layer: nn.Module) -> "Matrix | None":
        weight, bits = layer["weight"], getattr(layer, "bits", 16)
        if bits == 16:
            arrays, group_size = [weight], 32
        elif bits in (4, 8) and layer.mode == "affine" and layer.group_size % 32 == 0:
            arrays, group_size = [weight, layer["scales"], layer["biases"]], layer.group_size
        else:
            return None
        inputs = weight.shape[-1] * weight.itemsize * 8 // bits
        floats = [*arrays[bits < 16 :], *([layer["bias"]] if "bias" in layer else [])]
        dtype = floats[0].dtype
        if dtype not in (mx.bfloat16, mx.float16) or any(a.dtype != dtype for a in floats):
            return None
        if inputs % 32:
            return None
        arrays = [*arrays[: bits < 16], *floats]
        return cls(
            Format(dtype, bits, group_size, inputs),
            weight.shape[-2],
            "bias" in layer,
            tuple(arrays),
        )


class Product:
    """One launch that multiplies an input by one or more matrices of the same format."""

    def __init__(
        self, matrices: Sequence[Matrix], ending: Ending = "plain", experts: bool = False
    ) -> None:
        self.format, self._ending, self._experts = matrices[0].format, ending, experts
        self._parts = tuple((matrix.outputs, matrix.has_bias) for matrix in matrices)
        self._arrays = [array for matrix in matrices for array in matrix.arrays]
        self.widths = [outputs for outputs, _ in self._parts][: 1 if ending == "swiglu" else None]
        self._dtypes = [self.format.dtype] * len(self.widths)
        self._launches: dict[int, tuple[Kernel, int]] = {}

    def __call__(
        self, x: mx.array, shapes: Sequence[Sequence[int]], *extra: mx.array
    ) -> list[mx.array]:
        """`extra` is the residual, or each row's expert."""
        if x.shape[-1] != self.format.inputs:  # the kernel would run past the arrays' ends
            raise ValueError(f"A matrix with {self.format.inputs} inputs was given {x.shape}.")
        given = x.size // self.format.inputs
        rows = extra[0].size if self._experts else given
        per_block = _EXPERT_ROWS if self._experts else 8 if rows <= 8 else 32
        if per_block not in self._launches:
            spec = (self.format, self._parts, self._ending, self._experts, per_block)
            self._launches[per_block] = _generate(*spec)
        kernel, across = self._launches[per_block]
        blocks = (rows if self._experts else -(-rows // per_block), across, 1)
        scalars = [rows, rows // given]
        return kernel([x, *extra, *self._arrays], shapes, self._dtypes, scalars, blocks)


@cache
def _generate(
    form: Format, parts: tuple[tuple[int, bool], ...], ending: Ending, experts: bool, rows: int
) -> tuple[Kernel, int]:
    """The kernel, and its blocks across the outputs. `shared` rows read one row of `x`."""
    bf16, inputs = is_bf16(form.dtype), form.inputs
    warps = 8 if inputs >= 2048 else 4
    tiles = 2 if ending == "swiglu" or rows > 8 else 1
    span = 16 if ending == "swiglu" else 16 * tiles
    widths = [outputs for outputs, _ in parts][: 1 if ending == "swiglu" else None]
    names = ["x", *(["chosen"] if experts else ["residual"] if ending == "residual" else [])]
    for index, (_, has_bias) in enumerate(parts):
        letters = ("wsz" if form.bits < 16 else "w") + "b" * has_bias
        names += [f"{letter}{index}" for letter in letters]

    def tile(index: int) -> str:
        arrays = f"w{index}, s{index}, z{index}" if form.bits < 16 else f"w{index}, 0, 0"
        return f"{{{arrays}, expert * {parts[index][0]} + first, (expert + 1) * {parts[index][0]}}}"

    def bias(index: int) -> str:
        return f"(const half_bits*)b{index}" if parts[index][1] else "nullptr"

    if experts:
        # A block serves a run of rows with one expert, and leaves if its row does not begin one.
        body = f"""
            const int* experts = (int*)chosen;
            const int top = blockIdx.x, expert = experts[top];
            if (shared == 1 && top % {rows} && experts[top - 1] == expert) return;
            int rows = 1;
            while (shared == 1 && (top + rows) % {rows} && top + rows < total
                   && experts[top + rows] == expert) rows++;
            const long long source = top / shared;"""
    else:
        body = f"""
            const int top = blockIdx.x * {rows}, expert = 0;
            const long long source = top;
            const int rows = total - top;"""
    body += f"""
        int first = blockIdx.y * {span}, width = {widths[0]};
        Tile tiles[2] = {{{tile(0)}}};
        const half_bits* bias = {bias(0)};
        half_bits* out = (half_bits*)y0;"""
    blocks = -(-widths[0] // span)
    for index, width in enumerate(widths[1:], 1):
        body += f"""
            if (blockIdx.y >= {blocks}) {{
              first = (blockIdx.y - {blocks}) * {span}, width = {width};
              tiles[0] = {tile(index)}, bias = {bias(index)}, out = (half_bits*)y{index};
            }}"""
        blocks += -(-width // span)
    if ending == "swiglu":
        body += f"tiles[1] = {tile(1)};"
        value = "float value = sums[0] / (1 + expf(-sums[0])) * sums[1];"
    else:
        body += "tiles[1] = tiles[0]; tiles[1].first += 16;"
        value = f"float value = sums[r] + (bias ? to_float<{bf16}>(bias[expert * width + n]) : 0);"
    if ending == "residual":
        value += f"value += to_float<{bf16}>(((const half_bits*)residual)[at]);"
    body += f"""
        product<{bf16}, {form.bits}, {form.group_size}, {inputs}, {tiles}, {rows // 8}, {warps}>(
          (const half_bits*)x + source * {inputs}, rows, tiles,
          [&](int row, int output, const float* sums) {{
            for (int r = 0; r < {span // 16}; r++) {{
              const int n = first + r * 16 + output;
              const long long at = (long long)(top + row) * width + n;
              if (n >= width) return;
              {value}
              out[at] = to_pair<{bf16}>(value, 0);
            }}
          }});"""
    outputs = [f"y{index}" for index in range(len(widths))]
    return Kernel("linear", names + outputs, ["total", "shared"], 32 * warps, body), blocks
