"""Tilings for a GB10, whose multiprocessors are fewer than Hopper's and have less shared memory."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.switch_layers import SwitchLinear

from launcher.engine.backends.cuda import tiling
from launcher.engine.backends.cuda.formats import Format, Matrix
from launcher.engine.backends.cuda.matmul import Matmul
from launcher.engine.backends.cuda.moe_router import group
from tests.support.cuda import device, error, use_device  # noqa: F401
from tests.support.matmul import FORMATS, exact, launches, prepare  # noqa: F401

pytestmark = pytest.mark.cuda


GB10 = {"multiprocessors": 48, "shared_kib": 100}
FOUR_BITS = ("affine", 4, 64)


@pytest.mark.parametrize("form", [form for form in FORMATS if form], ids=str)
def test_only_a_small_device_changes_a_tiling_and_it_still_fits(form, monkeypatch):
    weights = Format(mx.bfloat16, *form)
    for tiles in (tiling._MANY_ROWS, tiling._SPLIT_ROWS, tiling._BUSY_EXPERTS):
        use_device(monkeypatch, multiprocessors=132)
        assert tiling.fit_to_device(tiles, weights) == tiles
        use_device(monkeypatch, **GB10)
        assert tiling.fit_to_device(tiles, weights).shared_bytes(weights) <= 99 * 1024


def test_fewer_multiprocessors_take_fewer_splits(monkeypatch):
    use_device(monkeypatch, multiprocessors=132)
    assert tiling.for_dense(32, 4096, 112, True)[1] == 4
    use_device(monkeypatch, **GB10)
    assert tiling.for_dense(32, 4096, 112, True)[1] == 2


def test_a_lone_block_of_a_dense_product_has_eight_warps(monkeypatch, launches):  # noqa: F811
    use_device(monkeypatch, **GB10)
    layer = prepare(nn.Linear(576, 136), FOUR_BITS)
    x = mx.random.normal((40, 576)).astype(mx.bfloat16)
    (output,) = Matmul([Matrix.of(layer, mx.bfloat16)])(x)
    assert error(output, exact(layer)(x)) < 0.008
    assert launches[-1].threads == 256


def test_a_lone_block_of_busy_experts_has_eight_warps(monkeypatch, launches):  # noqa: F811
    use_device(monkeypatch, **GB10)
    layer = prepare(SwitchLinear(320, 264, 2, bias=False), FOUR_BITS)
    x = mx.random.normal((80, 1, 320)).astype(mx.bfloat16)
    choices = mx.random.randint(0, 2, (80, 1))
    output = Matmul([Matrix.of(layer, mx.bfloat16)]).by_expert(x, group(choices, 2))
    expected = x.astype(mx.float32) @ exact(layer).weight[choices[:, 0]].swapaxes(1, 2)
    assert error(output, expected) < 0.008
    assert launches[-1].threads == 256
