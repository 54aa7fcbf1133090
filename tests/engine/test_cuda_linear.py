"""Matrix products against the plain path: on the GPU if there is one, else in an emulator."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.switch_layers import SwitchGLU

from launcher.engine.backends.cuda.linear import speed_up_linears
from tests.support.cuda import device, error  # noqa: F401

TOLERANCE = 0.02  # relative to float32, in norm; bfloat16 keeps three digits


def dense_weight(layer):
    if "scales" not in layer:
        return layer.weight.astype(mx.float32)
    scales, biases = layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)
    return mx.dequantize(layer.weight, scales, biases, layer.group_size, layer.bits)


@pytest.mark.parametrize(
    ("bits", "dtype", "inputs"),
    [(4, mx.bfloat16, 2240), (4, mx.float16, 192), (8, mx.bfloat16, 576), (16, mx.bfloat16, 160)],
)
def test_linear_layers(bits, dtype, inputs):
    mx.random.seed(0)
    layer = nn.Linear(inputs, 43)
    layer.set_dtype(dtype)
    layer = layer.to_quantized(64, bits) if bits < 16 else layer
    speed_up_linears(layer)
    assert layer._siblings
    for rows in (1, 7, 9, 37, 130):
        x = mx.random.normal((rows, 1, inputs)).astype(dtype)
        assert error(layer(x), x.astype(mx.float32) @ dense_weight(layer).T + layer.bias) < 0.01
    with pytest.raises(ValueError, match="was given"):
        layer(mx.zeros((2, 1, 2 * inputs), dtype))


@pytest.mark.parametrize("tokens", [3, 40])  # many tokens are sorted by expert first
def test_experts(tokens):
    mx.random.seed(0)
    experts = SwitchGLU(64, 96, 3, bias=True)
    experts.up_proj.bias = mx.random.normal((3, 96))
    experts.set_dtype(mx.bfloat16)
    nn.quantize(experts, 32, 4)
    x = mx.random.normal((tokens, 1, 64)).astype(mx.bfloat16)
    chosen = mx.random.randint(0, 3, (tokens, 1, 2)).astype(mx.uint32)
    mx.disable_compile()
    with mx.stream(mx.cpu):
        expected = experts(x.astype(mx.float32), chosen)
        mx.eval(expected)
    speed_up_linears(experts)
    assert error(experts(x, chosen), expected) < TOLERANCE
