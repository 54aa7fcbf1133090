"""A child that takes and returns memory of the pool, as another program would.

It is sent the Hardware and a floor, then targets in bytes. It gives memory back at once whenever
less than the floor is available.
"""

import mlx.core as mx

from launcher.engine.core.allocator import sync_device
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.ipc.heap import return_freed_memory
from launcher.ipc.parent import Parent
from launcher.settings.sizes import MIB

BLOCK_BYTES = 32 * MIB


def main(parent: Parent) -> None:
    hardware, floor_bytes = parent.receive()
    gauge = make_gauge(hardware, this_host({}))
    return_freed_memory()
    mx.set_cache_limit(0)
    # Zeros would be compressed, or never mapped.
    noise = mx.random.uniform(shape=(BLOCK_BYTES // 4,))
    blocks: list[mx.array] = []
    target, resting = 0, True
    while True:
        if (wanted := parent.receive(0.05 if resting else 0)) is not None:
            target = wanted // BLOCK_BYTES
        reading = gauge([])
        spare = (reading.available_bytes or 0) - reading.compressible_bytes - floor_bytes
        resting = False
        if blocks and (len(blocks) > target or spare < 0):
            blocks.pop()
            sync_device()
        elif len(blocks) < target and spare >= 2 * BLOCK_BYTES:
            blocks.append(noise + len(blocks))
            mx.eval(blocks[-1])
        else:
            resting = True
            sync_device()
