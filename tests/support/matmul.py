"""Shared helpers for the matmul kernel tests."""

import copy
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.model.weights import dequantized

# (mode, bits, group size), or None for unquantized weights.
FORMATS = [
    ("affine", 1, 128),
    ("affine", 2, 64),
    ("affine", 3, 32),
    ("affine", 4, 128),
    ("affine", 5, 64),
    ("affine", 6, 64),
    ("affine", 8, 32),
    ("mxfp4", 4, 32),
    ("nvfp4", 4, 16),
    ("mxfp8", 8, 32),
    None,
]
_PLAIN = {
    nn.QuantizedLinear: nn.Linear,
    nn.QuantizedEmbedding: nn.Embedding,
    QuantizedSwitchLinear: SwitchLinear,
    QuantizedMultiLinear: MultiLinear,
}


@pytest.fixture
def launches(device, monkeypatch):
    """Record the kernels that a test launches, and fail it if it calls MLX's quantized matmuls."""
    kernels = []
    launch = Kernel.__call__

    def record(kernel, *args):
        kernels.append(kernel)
        return launch(kernel, *args)

    mx.random.seed(0)
    monkeypatch.setattr(Kernel, "__call__", record)
    for name in ("quantized_matmul", "gather_qmm"):
        monkeypatch.delattr(mx, name)
    return kernels


def prepare(module, weight_format, dtype=mx.bfloat16, **options):
    """Cast a module to `dtype`, and quantize it to one of `FORMATS`."""
    module.set_dtype(dtype)
    if weight_format is None:
        return module
    mode, bits, group_size = weight_format
    with mx.stream(mx.cpu) if bits == 1 else nullcontext():  # MLX has no CUDA kernel for one bit
        if hasattr(module, "to_quantized"):
            return module.to_quantized(group_size, bits, mode, **options)
        nn.quantize(module, group_size, bits, mode=mode)
    return module


def quantized(inputs, outputs, group_size=64, dtype=mx.bfloat16, bias=False):
    """Return a random linear layer with 4-bit affine weights."""
    return prepare(nn.Linear(inputs, outputs, bias), ("affine", 4, group_size), dtype)


def float32_copy(module):
    """Return a copy of the module with dequantized float32 weights."""
    reference = copy.copy(module)
    for name, value in module.items():
        if isinstance(value, nn.Module):
            reference[name] = float32_copy(value)
        elif isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating):
            reference[name] = value.astype(mx.float32)
    if "scales" in reference:
        packed = reference.weight, reference.pop("scales"), reference.pop("biases", None)
        reference.weight = dequantized(reference, *packed, mx.float32)
        if "global_scale" in reference:
            reference.weight *= reference.global_scale[:, None, None] / (448 * 6)
        object.__setattr__(reference, "__class__", _PLAIN[type(module)])
    return reference
