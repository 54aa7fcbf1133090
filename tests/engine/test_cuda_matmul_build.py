"""Every matmul kernel builds for the GB10, with its arrays in registers."""

import re
import shutil
from itertools import cycle

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.switch_layers import SwitchLinear

from launcher.engine.backends.activations import ACTIVATIONS
from launcher.engine.backends.cuda import few_rows
from launcher.engine.backends.cuda.dequantize import dequantize, embedding_lookup
from launcher.engine.backends.cuda.formats import Matrix
from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.backends.cuda.matmul import Matmul
from launcher.engine.backends.cuda.moe_router import route
from tests.support.cuda import build, use_device
from tests.support.matmul import FORMATS, prepare

pytestmark = pytest.mark.cuda


GB10_SHARED_BYTES = 99 * 1024


@pytest.fixture
def kernels(monkeypatch):
    """Record the kernels that are launched on a GB10, without running them."""
    use_device(monkeypatch, multiprocessors=48, shared_kib=100)
    launched = {}

    def record(kernel, inputs, shapes, dtypes, *_):
        launched[kernel] = None
        return list(map(mx.zeros, shapes, dtypes))

    monkeypatch.setattr(Kernel, "__call__", record)
    return launched


def matrix(weight_format, outputs, inputs, experts=None):
    layer = SwitchLinear(inputs, outputs, experts) if experts else nn.Linear(inputs, outputs)
    return Matrix.from_layer(prepare(layer, weight_format), mx.bfloat16)


def use_every_tiling(weight_format):
    def zeros(*shape):
        return mx.zeros(shape, mx.bfloat16)

    # No other kernel takes an odd number of outputs.
    few = [(5, 63), (5, 3071), (5, 8191), (5, 16385)]
    for rows, outputs in (*few, (16, 1535), (24, 8191), (32, 4095), (64, 4093)):
        Matmul([matrix(weight_format, outputs, 4096)])(zeros(rows, 4096))
    for tokens, inputs in ((1, 2944), (1, 384), (2048, 2944)):
        groups, _ = route(zeros(tokens, 32), 4, True)
        experts = matrix(weight_format, 2880, inputs, 32)
        Matmul([experts, experts], ACTIVATIONS["clamped_swiglu"]).by_expert(
            zeros(tokens, inputs), groups
        )


@pytest.mark.parametrize("weight_format", [*FORMATS, ("affine", 6, 32)], ids=str)
def test_every_tiling_fits_in_shared_memory(weight_format, kernels):
    use_every_tiling(weight_format)
    assert len(kernels) == 13  # eleven tilings, routing and grouping
    assert max(kernel.shared_bytes for kernel in kernels) <= GB10_SHARED_BYTES


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_every_tiling_format_and_activation_builds(kernels, tmp_path, monkeypatch):
    x = mx.zeros((1, 256), mx.bfloat16)
    use_every_tiling(("affine", 4, 64))
    # The kernels for one row and for a few, in blocks of few warps and of many.
    monkeypatch.setattr(few_rows, "_MIN_WEIGHTS", {1: 0, 2: 0})
    for rows, inputs in ((1, 5120), (1, 32768), (8, 5120), (8, 17408), (16, 4096)):
        Matmul([matrix(("affine", 4, 64), 1024, inputs)])(mx.zeros((rows, inputs), mx.bfloat16))
    for weight_format, activation in zip(FORMATS, cycle([None, *ACTIVATIONS.values()])):
        Matmul([matrix(weight_format, 64, 256)] * (2 if activation else 3), activation)(x)
        dequantize(matrix(weight_format, 64, 256), x)
        embedding_lookup(matrix(weight_format, 64, 256), mx.array([1]))
    messages = build(kernels, tmp_path, "-arch=sm_121", "-Xptxas=-v")
    # The compiler may spill two words to fit one more block on a multiprocessor.
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", messages))) <= 8
