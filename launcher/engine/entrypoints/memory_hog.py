"""A child process that allocates and frees device memory, to simulate another program.

The first message is the Hardware and a floor in bytes, and each later message is the number of
bytes to hold. Whenever the machine has less than the floor available, blocks are freed at once.
"""

import mlx.core as mx

from launcher.engine.backends.registry import sync_device
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.ipc.heap import return_freed_memory
from launcher.ipc.parent import Parent
from launcher.settings.sizes import MIB

BLOCK_BYTES = 32 * MIB


def main(parent: Parent) -> None:
    """Move towards the latest target, one block at a time."""
    hardware, floor_bytes = parent.receive()
    gauge = make_gauge(hardware, this_host({}))
    return_freed_memory()
    mx.set_cache_limit(0)
    # Blocks hold noise, because the system would compress zeros, or never map their pages.
    noise = mx.random.uniform(shape=(BLOCK_BYTES // 4,))
    blocks: list[mx.array] = []
    num_target_blocks = 0
    is_idle = True
    while True:
        target_bytes = parent.receive(0.05 if is_idle else 0)
        if target_bytes is not None:
            num_target_blocks = target_bytes // BLOCK_BYTES
        reading = gauge([])
        spare_bytes = (reading.available_bytes or 0) - reading.compressible_bytes - floor_bytes
        is_idle = False
        if blocks and (len(blocks) > num_target_blocks or spare_bytes < 0):
            blocks.pop()
            sync_device()
        elif len(blocks) < num_target_blocks and spare_bytes >= 2 * BLOCK_BYTES:
            blocks.append(noise + len(blocks))
            mx.eval(blocks[-1])
        else:
            is_idle = True
            sync_device()
