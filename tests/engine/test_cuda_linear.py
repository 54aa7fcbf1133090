"""Dense products against the plain path: on the GPU if there is one, else in an emulator."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.activations import swiglu, swiglu_oai
from mlx_lm.models.mla import MultiLinear

from launcher.engine.backends.cuda import linear, tiling
from launcher.engine.backends.cuda.dequantize import dequantize
from launcher.engine.backends.cuda.formats import Matrix
from launcher.engine.backends.cuda.graph import GraphCache
from launcher.engine.backends.cuda.linear import MAX_QUANTIZED_ROWS, speed_up_linears
from launcher.engine.backends.cuda.matmul import Matmul
from tests.support.cuda import device, error  # noqa: F401
from tests.support.matmul import FORMATS, exact, launches, prepare  # noqa: F401

pytestmark = [pytest.mark.usefixtures("launches"), pytest.mark.cuda]
TOLERANCE = 0.008  # relative to float32, in norm; bfloat16 keeps three digits


def rows_of(rows, inputs, dtype=mx.bfloat16):
    return mx.random.normal((rows, 1, inputs)).astype(dtype)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_each_format_expands_to_its_exact_weights(form):
    """A row of the identity picks out one weight, so no error can hide in a sum."""
    for dtype in (mx.bfloat16, mx.float16):
        layer = nn.Linear(128, 16, bias=False)
        layer.weight *= 10 ** mx.repeat(mx.random.uniform(-1, 1, (16, 8)), 16, axis=-1)
        layer = prepare(layer, form, dtype)
        matrix, identity = Matrix.of(layer, dtype), mx.eye(128).astype(dtype)
        (actual,) = Matmul([matrix])(identity)
        expected = exact(layer).weight.T
        assert (abs(actual - expected) <= abs(expected) * mx.finfo(dtype).eps + 1e-7).all()
        assert not form or mx.array_equal(dequantize(matrix, identity).T, actual)


@pytest.mark.parametrize(
    ("form", "inputs", "outputs"),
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
def test_linear_layers(form, inputs, outputs, launches):  # noqa: F811
    layer = prepare(nn.Linear(inputs, outputs), form)
    plain = exact(layer)
    speed_up_linears(layer)
    for rows in (1, 8, 9, 35, 50, MAX_QUANTIZED_ROWS + 1):
        x = rows_of(rows, inputs)
        assert error(layer(x), plain(x)) < TOLERANCE
    assert len(launches) == (6 if form else 5)  # for the most rows, only an expansion
    with pytest.raises(ValueError, match="was given"):
        layer(rows_of(2, 2 * inputs))


@pytest.mark.parametrize(("rows", "split"), [(2, False), (20, True)])
def test_matrices_that_share_an_input(rows, split, monkeypatch):
    monkeypatch.setattr(tiling, "_NARROW_WEIGHT_ROWS", 0)
    assert (tiling.for_dense(rows, 120, 18, True)[1] > 1) == split
    layers = [nn.Linear(2240, outputs, bias=outputs == 24) for outputs in (80, 24, 16)]
    layers = [prepare(layer, ("affine", 4, 64)) for layer in layers]
    x = rows_of(rows, 2240)
    outputs = Matmul([Matrix.of(layer, mx.bfloat16) for layer in layers])(x)
    for layer, output in zip(layers, outputs, strict=True):
        assert error(output, exact(layer)(x)) < TOLERANCE


def test_a_matrix_with_many_outputs(monkeypatch):
    monkeypatch.setattr(tiling, "_WIDE_WEIGHT_ROWS", 64)
    layer, x = prepare(nn.Linear(2048, 72), ("affine", 4, 64)), rows_of(3, 2048)
    (output,) = Matmul([Matrix.of(layer, mx.bfloat16)])(x)
    assert error(output, exact(layer)(x)) < TOLERANCE


def test_partial_sums_are_added_in_a_replayed_step(monkeypatch):
    monkeypatch.setattr(tiling, "_NARROW_WEIGHT_ROWS", 0)
    assert tiling.for_dense(12, 64, 8, True)[1] > 1
    layer = prepare(nn.Linear(1024, 64), ("affine", 4, 64))
    plain, x = exact(layer), rows_of(12, 1024)
    mx.eval(layer.parameters(), x)
    speed_up_linears(layer)
    replay = GraphCache(lambda given: layer(2 * given))
    assert error(replay(x), plain(2 * x)) < TOLERANCE
    assert replay.has_graphs


@pytest.mark.parametrize("form", [None, ("affine", 3, 32), ("mxfp8", 8, 32)], ids=str)
def test_an_embedding_gives_its_rows(form, launches):  # noqa: F811
    layer = prepare(nn.Embedding(50, 96), form)
    expected = exact(layer)(mx.array([[7, 0], [49, 49]]))
    speed_up_linears(layer, mx.bfloat16)
    assert error(layer(mx.array([[7, 0], [49, 2**31 - 1]])), expected) < TOLERANCE
    assert len(launches) == 1


def test_a_tied_head_is_not_expanded_for_many_rows(monkeypatch, launches):  # noqa: F811
    monkeypatch.setattr(linear, "_MAX_EXPANDED_BYTES", 4096)
    head = prepare(nn.Embedding(50, 64), ("mxfp4", 4, 32))
    plain, x = exact(head), rows_of(MAX_QUANTIZED_ROWS + 1, 64)
    speed_up_linears(head, mx.bfloat16)
    assert error(head.as_linear(x), plain.as_linear(x)) < TOLERANCE
    assert len(launches) == 1


def test_what_no_kernel_reads_is_expanded():
    odd = prepare(nn.Linear(48, 8), ("nvfp4", 4, 16))
    wide = prepare(nn.Linear(64, 8), ("affine", 4, 64))
    heads = [prepare(MultiLinear(64, 64, 3), ("affine", 4, 64)) for _ in range(2)]
    for layer, x, options in (
        (odd, rows_of(2, 48), {}),
        (wide, rows_of(2, 64, mx.float32), {}),
        (heads[0], rows_of(3, 64), {"transpose": True}),
        (heads[1], rows_of(3, 64), {"transpose": False}),
    ):
        expected = exact(layer)(x, **options)
        speed_up_linears(layer)
        assert error(layer(x, **options), expected) < TOLERANCE


class MLP(nn.Module):
    def __init__(self, activation, before=lambda x: x, after=lambda y: y):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(64, 96), nn.Linear(64, 96)
        self.down_proj = nn.Linear(96, 64)
        self.activation, self.before, self.after = activation, before, after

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
def test_an_mlp_is_fused_only_if_it_computes_a_known_gate(parts, fused, launches):  # noqa: F811
    mlp = prepare(MLP(*parts), ("affine", 4, 32))
    plain, x = exact(mlp), 8 * rows_of(3, 64)
    speed_up_linears(mlp)
    assert error(mlp(x), plain(x)) < 2 * TOLERANCE
    assert len(launches) == (2 if fused else 3)
