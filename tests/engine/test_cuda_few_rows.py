"""The kernel that multiplies a few rows by 4-bit affine weights, against float32."""

import mlx.core as mx
import pytest
from mlx_lm.models.activations import swiglu

from launcher.engine.backends.activations import ACTIVATIONS
from launcher.engine.backends.cuda import few_rows
from launcher.engine.backends.cuda.few_rows import few_rows_tiling
from launcher.engine.backends.cuda.formats import Format, Matrix
from launcher.engine.backends.cuda.matmul import Matmul
from tests.support.cuda import device, relative_error, use_device  # noqa: F401
from tests.support.matmul import float32_copy, launches, quantized  # noqa: F401

pytestmark = pytest.mark.cuda


TOLERANCE = 0.003  # only the result is rounded
FOUR_BITS = Format(mx.bfloat16, "affine", 4, 64)


@pytest.fixture
def multiply(launches, monkeypatch):  # noqa: F811
    """Multiply as on a GPU so small that a block wraps around its ring buffer of stages."""
    use_device(monkeypatch, multiprocessors=2, shared_kib=100)
    monkeypatch.setattr(few_rows, "_MIN_WEIGHTS", {1: 0, 2: 0})
    monkeypatch.setattr(few_rows, "_BUSY_WARPS", 1)

    def run(layers, x, activation=None):
        outputs = Matmul([Matrix.from_layer(layer, x.dtype) for layer in layers], activation)(x)
        assert launches[-1].headers[-1].stem == "few_rows"
        return outputs

    return run


@pytest.mark.parametrize(
    ("rows", "inputs", "group_size", "dtype"),
    [
        (3, 2560, 64, mx.bfloat16),
        (13, 512, 128, mx.float16),  # one warp adds up both columns
        (8, 768, 32, mx.bfloat16),
        (16, 4352, 128, mx.bfloat16),  # split, with a warp to spare in the last part
    ],
    ids=str,
)
def test_matrices_that_share_an_input(rows, inputs, group_size, dtype, multiply):
    layers = [quantized(inputs, width, group_size, dtype, width == 32) for width in (64, 32, 16)]
    x = mx.random.normal((rows, 1, inputs)).astype(dtype)
    for layer, output in zip(layers, multiply(layers, x), strict=True):
        assert relative_error(output, float32_copy(layer)(x)) < TOLERANCE


def test_a_gated_activation_combines_two_matrices(multiply):
    gate, up = (quantized(1024, 56, bias=True) for _ in range(2))
    x = mx.random.normal((11, 1024)).astype(mx.bfloat16)
    (output,) = multiply([gate, up], x, ACTIVATIONS["swiglu"])
    assert relative_error(output, swiglu(float32_copy(gate)(x), float32_copy(up)(x))) < TOLERANCE


@pytest.mark.parametrize(
    ("dtype", "small", "large"), [(mx.bfloat16, 1e-15, 1e15), (mx.float16, 1e-3, 1e4)], ids=str
)
def test_each_row_keeps_its_precision_whatever_the_others_hold(dtype, small, large, multiply):
    layer = quantized(1024, 32, dtype=dtype)
    normal = mx.random.normal((1024,))
    finite = [
        normal * small,
        normal * large,
        abs(normal) + 2000,  # in float16, a group's sum would overflow
        mx.where(mx.arange(1024) % 300 == 5, 3000, normal),
    ]
    not_finite = [mx.where(mx.arange(1024) == 77, float(value), 1) for value in ("nan", "inf")]
    x = mx.stack([*finite, *not_finite, mx.zeros(1024)]).astype(dtype)
    (output,) = multiply([layer], x)
    for row in range(len(finite)):
        assert relative_error(output[row], float32_copy(layer)(x[row])) < TOLERANCE
    assert not mx.isfinite(output[-3:-1]).any()
    assert not output[-1].any()


@pytest.mark.parametrize(("multiprocessors", "shared_kib"), [(48, 100), (108, 164), (132, 228)])
def test_all_blocks_run_at_once(multiprocessors, shared_kib, monkeypatch):
    use_device(monkeypatch, multiprocessors, shared_kib)
    for inputs, outputs in ((2048, 248320), (5120, 248320), (5120, 16480), (17408, 5120)):
        tiles = few_rows_tiling(FOUR_BITS, inputs, [outputs], False, 8)
        resident_blocks = shared_kib * 1024 // (tiles.shared_bytes(FOUR_BITS) + 1024)
        assert 0.8 * multiprocessors < tiles.blocks * tiles.splits
        assert tiles.blocks * tiles.splits <= multiprocessors * resident_blocks


@pytest.mark.parametrize(
    ("weight_format", "inputs", "outputs", "is_gated", "rows"),
    [
        (Format(mx.bfloat16, "affine", 8, 64), 4096, 16384, False, 4),
        (Format(mx.bfloat16, "mxfp4", 4, 32), 4096, 16384, False, 4),
        (FOUR_BITS, 2880, 16384, False, 4),
        (FOUR_BITS, 4096, 16392, False, 4),
        (FOUR_BITS, 4096, 65536, False, 17),
        (FOUR_BITS, 4096, 4096, False, 4),  # too small to repay reading x first
        (FOUR_BITS, 16384, 4096, True, 4),  # an activation needs whole sums
        (FOUR_BITS, 16384, 128256, False, 4),  # the partial sums would be large
    ],
)
def test_other_matmuls_are_left_to_the_general_kernel(
    weight_format, inputs, outputs, is_gated, rows
):
    assert few_rows_tiling(weight_format, inputs, [outputs], is_gated, rows) is None
