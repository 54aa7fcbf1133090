"""The CUDA driver's memory pool, on a real GPU."""

import os

import mlx.core as mx
import pytest

from launcher.engine.backends.registry import sync_device
from launcher.hardware.nvidia import charged_bytes
from launcher.settings.sizes import MIB

pytestmark = pytest.mark.cuda


@pytest.mark.skipif(not (mx.cuda.is_available() and mx.device_count(mx.gpu)), reason="needs CUDA")
def test_freed_memory_goes_back_to_the_driver():
    def charged():
        return charged_bytes(mx.device_info(mx.gpu)["uuid"], [os.getpid()])

    with mx.stream(mx.gpu):
        limit = mx.set_cache_limit(0)
        blocks = [mx.zeros(64 * MIB, mx.uint8) for _ in range(16)]
        mx.eval(blocks)
        mx.synchronize()
        if (charged_before := charged()) is None:
            pytest.skip("the driver hides this process's memory")
        del blocks
        sync_device()
        mx.set_cache_limit(limit)
    assert charged_before - charged() >= 896 * MIB
