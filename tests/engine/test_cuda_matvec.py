"""The GEMV kernel, which multiplies one row by 4-bit affine weights, against float32."""

import mlx.core as mx
import pytest
from mlx_lm.models.activations import swiglu

from launcher.engine.backends.activations import ACTIVATIONS
from launcher.engine.backends.cuda.formats import Format, Matrix
from launcher.engine.backends.cuda.matmul import Matmul
from launcher.engine.backends.cuda.matvec import matvec_tiling
from tests.support.cuda import device, relative_error, use_device  # noqa: F401
from tests.support.matmul import float32_copy, launches, quantized  # noqa: F401

pytestmark = pytest.mark.cuda


TOLERANCE = 0.003  # only the result is rounded


@pytest.fixture
def multiply(launches, monkeypatch):  # noqa: F811
    """Multiply as on a GPU so small that a block wraps around its ring buffer of stages."""
    use_device(monkeypatch, multiprocessors=1, shared_kib=100)

    def run(layers, x, activation=None):
        outputs = Matmul([Matrix.from_layer(layer, x.dtype) for layer in layers], activation)(x)
        assert launches[-1].headers[-1].stem == "matvec"
        return outputs

    return run


@pytest.mark.parametrize(
    ("inputs", "group_size", "dtype"),
    [(4096, 64, mx.bfloat16), (256, 32, mx.float16), (8448, 128, mx.bfloat16)],
    ids=str,
)
def test_matrices_that_share_an_input(inputs, group_size, dtype, multiply):
    layers = [quantized(inputs, width, group_size, dtype, width == 24) for width in (148, 24, 4)]
    x = mx.random.normal((1, 1, inputs)).astype(dtype)
    for layer, output in zip(layers, multiply(layers, x), strict=True):
        assert relative_error(output, float32_copy(layer)(x)) < TOLERANCE


def test_a_gated_activation_combines_two_matrices(multiply):
    gate, up = (quantized(4096, 76, bias=True) for _ in range(2))
    x = mx.random.normal((1, 4096)).astype(mx.bfloat16)
    (output,) = multiply([gate, up], x, ACTIVATIONS["swiglu"])
    assert relative_error(output, swiglu(float32_copy(gate)(x), float32_copy(up)(x))) < TOLERANCE


def test_inputs_of_any_size_keep_their_precision(multiply):
    layer = quantized(4096, 32)
    normal = mx.random.normal((1, 4096))
    outliers = mx.where(mx.arange(4096) % 1000 == 5, 3000, normal)
    for x in (normal * 1e-15, normal * 1e15, abs(normal) + 100, outliers):
        x = x.astype(mx.bfloat16)
        assert relative_error(multiply([layer], x)[0], float32_copy(layer)(x)) < TOLERANCE
    assert not multiply([layer], mx.zeros((1, 4096), mx.bfloat16))[0].any()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_an_input_that_is_not_finite_reaches_every_output(value, multiply):
    x = mx.where(mx.arange(4096) == 77, value, 1).astype(mx.bfloat16)[None]
    assert not mx.isfinite(multiply([quantized(4096, 32)], x)[0]).any()


@pytest.mark.parametrize("inputs", [2048, 17408, 32768])
def test_blocks_fit_a_gb10(inputs, monkeypatch):
    use_device(monkeypatch, multiprocessors=48, shared_kib=100)
    weight_format = Format(mx.bfloat16, "affine", 4, 32)
    assert (
        matvec_tiling(weight_format, inputs, [8192], 1).shared_bytes(weight_format, 1) <= 99 * 1024
    )


@pytest.mark.parametrize(
    ("mode", "bits", "inputs", "outputs"),
    [
        ("affine", 8, 4096, 64),
        ("mxfp4", 4, 4096, 64),
        ("affine", 4, 2880, 64),
        ("affine", 4, 4096, 65),
        ("affine", 4, 33792, 64),
    ],
)
def test_other_matrices_are_left_to_the_tensor_cores(mode, bits, inputs, outputs):
    assert matvec_tiling(Format(mx.bfloat16, mode, bits, 32), inputs, [outputs], 1) is None
