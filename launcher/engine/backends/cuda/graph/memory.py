"""The fixed addresses that a graph needs, and copies between them and MLX's arrays."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.graph import driver
from launcher.engine.backends.cuda.graph.loop import Buffer
from launcher.engine.backends.cuda.graph.lowering import Program
from launcher.engine.backends.cuda.graph.tracing import Shape, Tensor, Unsupported
from launcher.engine.backends.cuda.kernel import Kernel

_ALIGNMENT = 256
_MAX_COPIED_BYTES = 1 << 20
_LOCATED_AT_ONCE, _COPY_THREADS = 64, 256

_NAMES = [f"a{n}" for n in range(_LOCATED_AT_ONCE)]
_LOCATE = Kernel(
    "graph/fused",
    [*_NAMES, "out"],
    [],
    1,
    "".join(f"((void**)out)[{n}] = {name};" for n, name in enumerate(_NAMES)),
)
_ADDRESS = "(void*)((unsigned long long)high << 32 | unsigned(low))"
_WRITE, _READ = (
    Kernel("graph/fused", ["given", "out"], ["low", "high", "count"], _COPY_THREADS, body)
    for body in (f"copy_bytes({_ADDRESS}, given, count);", f"copy_bytes(out, {_ADDRESS}, count);")
)


class Pinned(NamedTuple):
    """The address holds while the array is kept and the host does not read it, which moves it."""

    array: mx.array
    address: int


def lay_out(program: Program, keep_all: bool = False) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in the arena, and the arena's size. Unless all are kept, a buffer's room
    is used again once the last launch that takes it has ended."""
    uses = [program.inputs, *(launch.places for launch in program.launches), [program.output]]
    last = {place.buffer: time for time, places in enumerate(uses) for place in places}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use
    size = _ALIGNMENT
    for time, places in enumerate(uses):
        live = [(0, size, time)] if keep_all else [span for span in live if span[2] >= time]
        for buffer, _ in places:
            if buffer.constant is None and buffer not in offsets:
                start, length = 0, -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
                for begin, end, _ in sorted(live):
                    if start + length <= begin:
                        break
                    start = max(start, end)
                live.append((start, start + length, last[buffer]))
                offsets[buffer], size = start, max(size, start + length)
    return offsets, size


def pin(arrays: Sequence[mx.array]) -> list[Pinned]:
    """Each array, in row-major order."""
    # MLX copies an argument that is not contiguous, each time that it is given.
    found = _locate([array for array in arrays for _ in range(2)])
    pinned = []
    for array, address, again in zip(arrays, found[::2], found[1::2], strict=True):
        if address != again:
            if array.nbytes > _MAX_COPIED_BYTES:
                raise Unsupported(f"its weight of shape {array.shape} is not contiguous")
            array = mx.contiguous(array)
            (address,) = _locate([array])
        pinned.append(Pinned(array, address))
    return pinned


def write(array: mx.array, address: int) -> mx.array:
    """The result holds nothing, and is only there to be evaluated."""
    return _copy(_WRITE, array, (4,), mx.int32, address, array.nbytes)


def read(address: int, tensor: Tensor, arena: mx.array) -> mx.array:
    _, shape, dtype = tensor
    return _copy(_READ, arena, shape, dtype, address, prod(shape) * dtype.size)


def upload(values: np.ndarray, arena: Pinned) -> mx.array:
    """The host's values in device memory, by way of an arena that no step is using."""
    driver.upload(values, arena.address)
    dtype = getattr(mx, values.dtype.name)
    result = _copy(_READ, arena.array, values.shape, dtype, arena.address, values.nbytes)
    mx.async_eval(result)
    return result


def download(array: mx.array, arena: Pinned) -> np.ndarray:
    """Its bytes, by the same way. Its buffer stays on the device."""
    mx.async_eval(write(array, arena.address))
    return driver.download(arena.address, array.nbytes)


def _locate(arrays: list[mx.array]) -> list[int]:
    count, shape = len(arrays), (_LOCATED_AT_ONCE,)
    padded = arrays + [mx.array(0)] * (-count % _LOCATED_AT_ONCE)
    groups = (padded[at : at + _LOCATED_AT_ONCE] for at in range(0, count, _LOCATED_AT_ONCE))
    found = [_LOCATE(group, [shape], [mx.int64], [], (1, 1, 1))[0] for group in groups]
    return list(mx.concatenate(found).tolist()[:count]) if found else []


def _copy(
    kernel: Kernel, given: mx.array, shape: Shape, dtype: mx.Dtype, address: int, nbytes: int
) -> mx.array:
    low = (address + 2**31) % 2**32 - 2**31
    blocks = (nbytes // (16 * _COPY_THREADS) + 1, 1, 1)
    return kernel([given], [shape], [dtype], [low, address >> 32, nbytes], blocks)[0]
