"""Weights of one bit never reach MLX's CUDA kernels, which would return garbage for them."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from launcher.engine.backends.portable import backend
from launcher.engine.model import one_bit
from launcher.errors import LaunchError, SettingsError
from launcher.settings.schema import FastPathSettings
from tests.support.plans import plan_for


@pytest.mark.parametrize("change", [{"fast.linear_kernels": False}, {"model.dtype": "float32"}])
def test_a_cuda_plan_without_the_kernels_is_refused(tiny, change):
    model = tiny(dtype="bfloat16", bits=1)
    assert plan_for(model, profile="gb10", hardware=None).settings.fast.linear_kernels
    assert plan_for(model, change).fit.model_spec.quantization == "1-bit"  # the CPU reads them
    with pytest.raises(SettingsError, match="cannot read 1-bit weights on CUDA"):
        plan_for(model, change, profile="gb10", hardware=None)


def test_one_such_layer_stops_a_start_that_has_lost_the_kernels(monkeypatch):
    monkeypatch.setattr(backend, "fix_narrow_rope", lambda: None)
    model = nn.Sequential(nn.QuantizedLinear(64, 64, bits=4), nn.QuantizedLinear(64, 64, bits=1))
    backend.PortableBackend(FastPathSettings(), on_cuda=True).prepare(model, None)
    without_kernels = backend.PortableBackend(FastPathSettings(linear_kernels=False), on_cuda=True)
    with pytest.raises(LaunchError, match="cannot read 1-bit weights on CUDA"):
        without_kernels.prepare(model, None)


def test_only_conversions_of_one_bit_move_to_the_cpu(monkeypatch):
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    for name in ("quantize", "dequantize"):
        monkeypatch.setattr(mx, name, lambda *_, stream=None, **__: stream)
    one_bit.convert_one_bit_on_cpu.__wrapped__()
    for bits, stream in ((1, mx.cpu), (4, None)):
        assert mx.quantize("w", 64, bits) is mx.quantize("w", bits=bits) is stream
        assert (
            mx.dequantize("w", "s", "b", 64, bits) is mx.dequantize("w", "s", bits=bits) is stream
        )
