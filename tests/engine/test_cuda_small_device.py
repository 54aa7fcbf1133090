"""Tilings for a GB10, whose multiprocessors are fewer than Hopper's and have less shared memory."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.switch_layers import SwitchLinear

from launcher.engine.backends.cuda import tiling
from launcher.engine.backends.cuda.formats import Format, Matrix
from launcher.engine.backends.cuda.matmul import Matmul
from launcher.engine.backends.cuda.moe_router import group_by_expert
from tests.support.cuda import device, relative_error, use_device  # noqa: F401
from tests.support.matmul import FORMATS, float32_copy, launches, prepare  # noqa: F401

pytestmark = pytest.mark.cuda


GB10 = {"multiprocessors": 48, "shared_kib": 100}
FOUR_BITS = ("affine", 4, 64)


@pytest.mark.parametrize(
    "weight_format", [weight_format for weight_format in FORMATS if weight_format], ids=str
)
def test_only_a_small_device_changes_a_tiling_and_it_still_fits(weight_format, monkeypatch):
    weights = Format(mx.bfloat16, *weight_format)
    for tiles in (tiling._MANY_ROWS, tiling._BUSY_EXPERTS):
        use_device(monkeypatch, multiprocessors=132)
        assert tiling.fit_to_device(tiles, weights) == tiles
        use_device(monkeypatch, **GB10)
        assert tiling.fit_to_device(tiles, weights).shared_bytes(weights) <= 99 * 1024


def test_fewer_multiprocessors_take_fewer_splits(monkeypatch):
    weights = Format(mx.bfloat16, *FOUR_BITS)
    use_device(monkeypatch, multiprocessors=132)
    assert tiling.for_dense(weights, 16, 1536, 14336, True).splits == 8
    use_device(monkeypatch, **GB10)
    assert tiling.for_dense(weights, 16, 1536, 14336, True).splits == 2


@pytest.mark.parametrize(("inputs", "warps_along"), [(1152, 4), (320, 2)])
def test_experts_whose_blocks_do_not_run_at_once(inputs, warps_along, monkeypatch, launches):  # noqa: F811
    use_device(monkeypatch, multiprocessors=1, shared_kib=100)
    layer = prepare(SwitchLinear(inputs, 72, 4, bias=False), FOUR_BITS)
    x = mx.random.normal((6, 1, inputs)).astype(mx.bfloat16)
    choices = mx.random.randint(0, 4, (6, 1))
    output = Matmul([Matrix.from_layer(layer, mx.bfloat16)]).by_expert(
        x, group_by_expert(choices, 4)
    )
    expected = x.astype(mx.float32) @ float32_copy(layer).weight[choices[:, 0]].swapaxes(1, 2)
    assert relative_error(output, expected) < 0.008
    assert f"{warps_along}, 2>" in launches[-1].definition


def test_a_lone_block_of_a_dense_matmul_has_eight_warps(monkeypatch, launches):  # noqa: F811
    use_device(monkeypatch, **GB10)
    layer = prepare(nn.Linear(576, 136), FOUR_BITS)
    x = mx.random.normal((40, 576)).astype(mx.bfloat16)
    (output,) = Matmul([Matrix.from_layer(layer, mx.bfloat16)])(x)
    assert relative_error(output, float32_copy(layer)(x)) < 0.008
    assert launches[-1].threads == 256


def test_a_lone_block_of_busy_experts_has_eight_warps(monkeypatch, launches):  # noqa: F811
    use_device(monkeypatch, **GB10)
    layer = prepare(SwitchLinear(320, 264, 2, bias=False), FOUR_BITS)
    x = mx.random.normal((80, 1, 320)).astype(mx.bfloat16)
    choices = mx.random.randint(0, 2, (80, 1))
    output = Matmul([Matrix.from_layer(layer, mx.bfloat16)]).by_expert(
        x, group_by_expert(choices, 2)
    )
    expected = x.astype(mx.float32) @ float32_copy(layer).weight[choices[:, 0]].swapaxes(1, 2)
    assert relative_error(output, expected) < 0.008
    assert launches[-1].threads == 256
