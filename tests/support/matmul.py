"""What the tests of matrix products share."""

import copy

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from launcher.engine.backends.cuda.kernel import Kernel

# (mode, bits, group size), or None for plain weights.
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
    """The kernels that a test launches. Reaching MLX's quantized products fails it."""
    kernels, launch = [], Kernel.__call__

    def record(kernel, *args):
        kernels.append(kernel)
        return launch(kernel, *args)

    mx.random.seed(0)
    monkeypatch.setattr(Kernel, "__call__", record)
    for name in ("quantized_matmul", "gather_qmm"):
        monkeypatch.delattr(mx, name)
    return kernels


def prepare(module, form, dtype=mx.bfloat16, **options):
    module.set_dtype(dtype)
    if form is None:
        return module
    mode, bits, group_size = form
    if hasattr(module, "to_quantized"):
        return module.to_quantized(group_size, bits, mode, **options)
    nn.quantize(module, group_size, bits, mode=mode)
    return module


def exact(module):
    """A twin of the module with plain float32 weights."""
    twin = copy.copy(module)
    for name, value in module.items():
        if isinstance(value, nn.Module):
            twin[name] = exact(value)
        elif isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating):
            twin[name] = value.astype(mx.float32)
    if "scales" in twin:
        packed = twin.weight, twin.pop("scales"), twin.pop("biases", None)
        twin.weight = mx.dequantize(
            *packed, twin.group_size, twin.bits, twin.mode, dtype=mx.float32
        )
        if "global_scale" in twin:
            twin.weight *= twin.global_scale[:, None, None] / (448 * 6)
        object.__setattr__(twin, "__class__", _PLAIN[type(module)])
    return twin
