"""Read tensors from their files into device memory, on several threads.

MLX reads one tensor at a time into fresh host memory, and the driver then copies that through its
own buffer. Here each thread reads a piece into page-locked memory, from which the GPU takes it.
"""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda import context
from launcher.engine.backends.cuda.block_pool import with_addresses
from launcher.engine.model.stored_tensors import StoredTensor
from launcher.settings.sizes import MIB

# Their product is all the host memory that this takes. It fits in the runtime's overhead, whose
# libraries have not run yet.
NUM_THREADS = 4
PIECE_BYTES = 8 * MIB


def can_run() -> bool:
    """Return whether the kernel that finds addresses runs. If not, the start-up check says why."""
    try:
        with_addresses([mx.zeros(1)])
    except RuntimeError:
        return False
    return True


def read_tensors(groups: Iterable[Sequence[StoredTensor]]) -> list[mx.array]:
    """Implement `TensorReader`. Each group is allocated while the one before it is being read."""
    arrays: list[mx.array] = []
    free_buffers: SimpleQueue[np.ndarray] = SimpleQueue()
    for buffer in np.split(context.page_locked_buffer(NUM_THREADS * PIECE_BYTES), NUM_THREADS):
        free_buffers.put(buffer)

    def copy_piece(tensor: StoredTensor, start: int, address: int) -> None:
        piece = tensor.byte_range[start : start + PIECE_BYTES]
        buffer = free_buffers.get()
        try:
            data = buffer[: len(piece)]
            with tensor.path.open("rb", buffering=0) as file:
                _read_exactly(file.fileno(), piece.start, data.data)
            context.copy_to_device(data, address + start)
        finally:
            free_buffers.put(buffer)

    in_flight: list[Future[None]] = []
    with ThreadPoolExecutor(NUM_THREADS, "weights-read") as threads:
        for group in groups:
            targets = with_addresses([mx.zeros(tensor.shape, tensor.dtype) for tensor in group])
            arrays += (target.array for target in targets)
            previous = in_flight
            in_flight = [
                threads.submit(copy_piece, tensor, start, target.address)
                for tensor, target in zip(group, targets, strict=True)
                for start in range(0, len(tensor.byte_range), PIECE_BYTES)
            ]
            _finish(previous)
        _finish(in_flight)
    return arrays


def _read_exactly(descriptor: int, offset: int, buffer: memoryview) -> None:
    """Fill `buffer`, or raise an error that starts as MLX's does for a failed read."""
    while buffer:
        try:
            num_bytes = os.preadv(descriptor, [buffer], offset)
        except OSError as error:
            raise RuntimeError(f"[read] {error.strerror}") from None
        if not num_bytes:
            raise RuntimeError("[read] A file ends before its last tensor")
        offset += num_bytes
        buffer = buffer[num_bytes:]


def _finish(copies: Iterable[Future[None]]) -> None:
    for copy in copies:
        copy.result()
