"""What the tests of CUDA kernels share. Importing `device` into a test file applies it there."""

import shutil
import sys

import mlx.core as mx
import pytest

from tests.support import cuda_emulator


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if mx.cuda.is_available() and mx.device_count(mx.gpu):
        mx.enable_compile()
        with mx.stream(mx.gpu):
            yield
        mx.disable_compile()
        return
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs a CUDA GPU, or Linux with g++ for the emulator")
    cuda_emulator.install(monkeypatch.setattr)
    yield


def error(actual, expected):
    actual, expected = actual.astype(mx.float32), expected.astype(mx.float32)
    return (mx.linalg.norm(actual - expected) / mx.linalg.norm(expected)).item()
