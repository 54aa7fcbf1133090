"""Apply a gated MLP's activation to projections that cuBLAS has computed, at full bandwidth."""

import math
from functools import cache

import mlx.core as mx

from launcher.engine.backends.activations import GatedActivation
from launcher.engine.backends.cuda.kernel import Kernel, is_bf16

_THREADS = 256


def activate(activation: GatedActivation, gate: mx.array, up: mx.array) -> mx.array:
    """Return `activation(gate, up)`. Both have one 16-bit dtype, and rows of a multiple of 8."""
    num_pieces = gate.size // 8
    grid = math.ceil(num_pieces / _THREADS), 1, 1
    kernel = _kernel(activation, gate.dtype)
    return kernel([gate, up], [gate.shape], [gate.dtype], [num_pieces], grid)[0]


@cache
def _kernel(activation: GatedActivation, dtype: mx.Dtype) -> Kernel:
    body = f"""constexpr bool BF16 = {is_bf16(dtype)};
        const int index = blockIdx.x * blockDim.x + threadIdx.x;
        if (index >= pieces) return;
        const uint4 gate_piece = ((uint4*)gates)[index], up_piece = ((uint4*)ups)[index];
        ((uint4*)out)[index] = piece_of<BF16>([&](int i) {{
          const float gate = number_at<BF16>(gate_piece, i), up = number_at<BF16>(up_piece, i);
          return {activation.source};
        }});"""
    return Kernel("elementwise", ["gates", "ups", "out"], ["pieces"], _THREADS, body)
