"""Shared helpers for the CUDA kernel tests. Importing `device` into a test file applies it."""

import shutil
import subprocess
import sys

import mlx.core as mx
import pytest

from launcher.engine.backends.cuda import device as cuda_device
from launcher.engine.protocol.request import SamplingParams
from tests.support import cuda_emulator
from tests.support.plans import tokens_of


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """Run the test on the GPU if there is one, else in the emulator."""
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


def use_device(monkeypatch, multiprocessors, shared_kib=228):
    """Choose tilings as for a GPU of this size."""
    gpu = cuda_device.Device(multiprocessors, shared_kib * 1024)
    monkeypatch.setattr(cuda_device, "current", lambda: gpu)


def relative_error(actual, expected):
    actual = actual.astype(mx.float32)
    expected = expected.astype(mx.float32)
    return (mx.linalg.norm(actual - expected) / mx.linalg.norm(expected)).item()


def forced_token_params(vocab_size=320):
    """Return sampling parameters whose bias forces every token, and that report all logprobs."""
    return SamplingParams(logit_bias={9: 8}, logprobs=vocab_size)


def assert_same_distributions(outputs, expected):
    """Compare the logits of the unbiased tokens, since the biased token's logprob hardly moves."""

    def centred_logits(output):
        logprobs = [logprob for token, logprob in sorted(output.token.alternatives) if token != 9]
        return mx.array(logprobs) - mx.array(logprobs).mean()

    assert tokens_of(outputs) == tokens_of(expected)
    for output, reference in zip(outputs, expected, strict=True):
        distance = relative_error(centred_logits(output), centred_logits(reference))
        assert distance < 0.1, distance


def build(kernels, folder, *options):
    """Compile kernels in one file, since nvcc is slow to start, and return its messages."""
    headers = list(dict.fromkeys(path for kernel in kernels for path in kernel.headers))
    lines = [f'#include "{path}"' for path in (headers[0].with_stem("primitives"), *headers)]
    for number, kernel in enumerate(kernels):
        entry = kernel.definition.replace("entry", f"entry{number}", 1)
        lines.append(f"__global__ void __launch_bounds__({kernel.threads}) {entry}")
    (folder / "all.cu").write_text("\n".join(lines))
    command = ["nvcc", "-cubin", *options, "all.cu"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr
