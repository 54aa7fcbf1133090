"""Dense matmuls against float32: on the GPU if there is one, else in an emulator."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.activations import swiglu, swiglu_oai
from mlx_lm.models.mla import MultiLinear

from launcher.engine.backends.activations import ACTIVATIONS
from launcher.engine.backends.cuda import linear, tiling
from launcher.engine.backends.cuda.dequantize import dequantize
from launcher.engine.backends.cuda.formats import Format, Matrix
from launcher.engine.backends.cuda.graph import GraphCache
from launcher.engine.backends.cuda.linear import MAX_QUANTIZED_ROWS, speed_up_linears
from launcher.engine.backends.cuda.matmul import Matmul
from tests.support.cuda import device, relative_error, use_device  # noqa: F401
from tests.support.matmul import FORMATS, float32_copy, launches, prepare  # noqa: F401

pytestmark = [pytest.mark.usefixtures("launches"), pytest.mark.cuda]
TOLERANCE = 0.008  # relative to float32, in norm; bfloat16 keeps three digits
FOUR_BITS = Format(mx.bfloat16, "affine", 4, 64)


def rows_of(rows, inputs, dtype=mx.bfloat16):
    return mx.random.normal((rows, 1, inputs)).astype(dtype)


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_each_format_dequantizes_to_its_exact_weights(weight_format):
    """A row of the identity picks out one weight, so no error can hide in a sum."""
    for dtype in (mx.bfloat16, mx.float16):
        layer = nn.Linear(128, 16, bias=False)
        layer.weight *= 10 ** mx.repeat(mx.random.uniform(-1, 1, (16, 8)), 16, axis=-1)
        layer = prepare(layer, weight_format, dtype)
        matrix = Matrix.from_layer(layer, dtype)
        identity = mx.eye(128).astype(dtype)
        (actual,) = Matmul([matrix])(identity)
        expected = float32_copy(layer).weight.T
        assert (abs(actual - expected) <= abs(expected) * mx.finfo(dtype).eps + 1e-7).all()
        assert not weight_format or mx.array_equal(dequantize(matrix, identity).T, actual)


def test_one_bit_weights_dequantize_as_in_mlx_on_the_cpu():
    layer = prepare(nn.Linear(256, 8), ("affine", 1, 128), mx.float32)
    expected = mx.dequantize(layer.weight, layer.scales, layer.biases, 128, 1, stream=mx.cpu)
    assert mx.allclose(float32_copy(layer).weight, expected)


@pytest.mark.parametrize(
    ("weight_format", "inputs", "outputs"),
    [
        (("affine", 4, 64), 2240, 43),  # the inputs end within a step, the outputs within a tile
        (("affine", 6, 32), 32, 1),
        (("affine", 8, 128), 1152, 64),
        (("mxfp4", 4, 32), 1120, 24),  # rows of scales begin at odd addresses
        (("nvfp4", 4, 16), 96, 48),
        (None, 288, 43),
    ],
    ids=str,
)
def test_linear_layers(weight_format, inputs, outputs, launches):  # noqa: F811
    layer = prepare(nn.Linear(inputs, outputs), weight_format)
    reference = float32_copy(layer)
    speed_up_linears(layer)
    for rows in (1, 8, 9, 35, 50, MAX_QUANTIZED_ROWS + 1):
        x = rows_of(rows, inputs)
        assert relative_error(layer(x), reference(x)) < TOLERANCE
    assert len(launches) == (6 if weight_format else 5)  # the largest input only dequantizes
    with pytest.raises(ValueError, match="was given"):
        layer(rows_of(2, 2 * inputs))


@pytest.mark.parametrize(("rows", "multiprocessors"), [(2, 2), (20, 132)])
def test_matrices_that_share_an_input_are_split_together(rows, multiprocessors, monkeypatch):
    monkeypatch.setattr(tiling, "_NARROW_WEIGHT_ROWS", 0)
    use_device(monkeypatch, multiprocessors)
    assert tiling.for_dense(FOUR_BITS, rows, 120, 2240, True).splits > 1
    layers = [nn.Linear(2240, outputs, bias=outputs == 24) for outputs in (80, 24, 16)]
    layers = [prepare(layer, ("affine", 4, 64)) for layer in layers]
    x = rows_of(rows, 2240)
    outputs = Matmul([Matrix.from_layer(layer, mx.bfloat16) for layer in layers])(x)
    for layer, output in zip(layers, outputs, strict=True):
        assert relative_error(output, float32_copy(layer)(x)) < TOLERANCE


@pytest.mark.parametrize(
    ("rows", "outputs", "weight_rows", "threads"),
    [(32, 64, 64, 256), (12, 96, 64, 128), (24, 144, 144, 192), (19, 152, 64, 128)],
)
def test_the_tiling_for_some_rows_is_the_first_that_runs_in_one_wave(
    rows, outputs, weight_rows, threads, monkeypatch
):
    monkeypatch.setattr(tiling, "_NARROW_WEIGHT_ROWS", 0)
    use_device(monkeypatch, multiprocessors=1)
    tiles = tiling.for_dense(FOUR_BITS, rows, 2 * outputs, 768, False)
    assert (tiles.weight_rows, tiles.threads) == (weight_rows, threads)
    gate, up = (prepare(nn.Linear(768, outputs), ("affine", 4, 64)) for _ in range(2))
    matrices = [Matrix.from_layer(layer, mx.bfloat16) for layer in (gate, up)]
    x = rows_of(rows, 768)
    (output,) = Matmul(matrices, ACTIVATIONS["swiglu"])(x)
    expected = nn.silu(float32_copy(gate)(x)) * float32_copy(up)(x)
    assert relative_error(output, expected) < TOLERANCE


def test_a_matrix_with_many_outputs(monkeypatch):
    monkeypatch.setattr(tiling, "_WIDE_WEIGHT_ROWS", 64)
    layer = prepare(nn.Linear(2048, 72), ("affine", 4, 64))
    x = rows_of(3, 2048)
    (output,) = Matmul([Matrix.from_layer(layer, mx.bfloat16)])(x)
    assert relative_error(output, float32_copy(layer)(x)) < TOLERANCE


def test_split_k_partial_sums_are_added_in_a_graph(monkeypatch):
    monkeypatch.setattr(tiling, "_NARROW_WEIGHT_ROWS", 0)
    assert tiling.for_dense(FOUR_BITS, 12, 64, 2048, True).splits > 1
    layer = prepare(nn.Linear(2048, 64), ("affine", 4, 64))
    reference = float32_copy(layer)
    x = rows_of(12, 2048)
    mx.eval(layer.parameters(), x)
    speed_up_linears(layer)
    graphs = GraphCache(lambda inputs: layer(2 * inputs))
    assert relative_error(graphs(x), reference(2 * x)) < TOLERANCE
    assert graphs.has_graphs


@pytest.mark.parametrize("weight_format", [None, ("affine", 3, 32), ("mxfp8", 8, 32)], ids=str)
def test_an_embedding_gives_its_rows(weight_format, launches):  # noqa: F811
    layer = prepare(nn.Embedding(50, 96), weight_format)
    expected = float32_copy(layer)(mx.array([[7, 0], [49, 49]]))
    speed_up_linears(layer, mx.bfloat16)
    assert relative_error(layer(mx.array([[7, 0], [49, 2**31 - 1]])), expected) < TOLERANCE
    assert len(launches) == 1


def test_a_large_tied_head_is_not_dequantized_for_many_rows(monkeypatch, launches):  # noqa: F811
    monkeypatch.setattr(linear, "_MAX_DEQUANTIZED_BYTES", 4096)
    head = prepare(nn.Embedding(50, 64), ("mxfp4", 4, 32))
    reference = float32_copy(head)
    x = rows_of(MAX_QUANTIZED_ROWS + 1, 64)
    speed_up_linears(head, mx.bfloat16)
    assert relative_error(head.as_linear(x), reference.as_linear(x)) < TOLERANCE
    assert len(launches) == 1


def test_weights_that_no_kernel_takes_are_dequantized():
    odd = prepare(nn.Linear(48, 8), ("nvfp4", 4, 16))
    wide = prepare(nn.Linear(64, 8), ("affine", 4, 64))
    heads = [prepare(MultiLinear(64, 64, 3), ("affine", 4, 64)) for _ in range(2)]
    for layer, x, options in (
        (odd, rows_of(2, 48), {}),
        (wide, rows_of(2, 64, mx.float32), {}),
        (heads[0], rows_of(3, 64), {"transpose": True}),
        (heads[1], rows_of(3, 64), {"transpose": False}),
    ):
        expected = float32_copy(layer)(x, **options)
        speed_up_linears(layer)
        assert relative_error(layer(x, **options), expected) < TOLERANCE


class MLP(nn.Module):
    def __init__(self, activation, before=lambda x: x, after=lambda y: y):
        super().__init__()
        self.gate_proj = nn.Linear(64, 96)
        self.up_proj = nn.Linear(64, 96)
        self.down_proj = nn.Linear(96, 64)
        self.activation = activation
        self.before = before
        self.after = after

    def __call__(self, x):
        x = self.before(x)
        return self.after(self.down_proj(self.activation(self.gate_proj(x), self.up_proj(x))))


@pytest.mark.parametrize(
    ("parts", "fused"),
    [
        ((swiglu,), True),
        ((lambda gate, up: nn.gelu_approx(gate) * up,), True),
        ((swiglu_oai,), True),
        ((lambda gate, up: nn.gelu(gate) * up,), False),
        ((lambda gate, up: swiglu(up, gate),), False),
        ((lambda gate, up: swiglu(mx.minimum(gate, 100), up),), False),
        ((swiglu, lambda x: x / 2), False),
        ((swiglu, lambda x: x, lambda y: y / 2), False),
    ],
)
def test_an_mlp_is_fused_only_if_it_computes_a_known_activation(parts, fused, launches):  # noqa: F811
    mlp = prepare(MLP(*parts), ("affine", 4, 32))
    reference = float32_copy(mlp)
    x = 8 * rows_of(3, 64)
    speed_up_linears(mlp)
    assert relative_error(mlp(x), reference(x)) < 2 * TOLERANCE
    assert len(launches) == (2 if fused else 3)


@pytest.mark.parametrize("activation", [swiglu, swiglu_oai])
def test_an_mlp_on_cublas_takes_one_launch_for_its_activation(activation, launches):  # noqa: F811
    mlp = prepare(MLP(activation), None)
    reference = float32_copy(mlp)
    x = 8 * rows_of(linear.MAX_ROWS + 1, 64)
    speed_up_linears(mlp)
    assert relative_error(mlp(x), reference(x)) < 2 * TOLERANCE
    assert len(launches) == 1
