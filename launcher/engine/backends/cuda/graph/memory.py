"""Give a graph's buffers fixed addresses, and copy between those addresses and MLX's arrays."""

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
_ADDRESSES_PER_LAUNCH = 64
_COPY_THREADS = 256

_NAMES = [f"a{number}" for number in range(_ADDRESSES_PER_LAUNCH)]
_FIND_ADDRESSES = Kernel(
    "graph/fused",
    [*_NAMES, "out"],
    [],
    1,
    "".join(f"((void**)out)[{number}] = {name};" for number, name in enumerate(_NAMES)),
)
_ADDRESS = "(void*)((unsigned long long)high << 32 | unsigned(low))"
_WRITE, _READ = (
    Kernel("graph/fused", ["given", "out"], ["low", "high", "count"], _COPY_THREADS, body)
    for body in (f"copy_bytes({_ADDRESS}, given, count);", f"copy_bytes(out, {_ADDRESS}, count);")
)
_SUBTRACT = Kernel(
    "graph/fused",
    ["amounts", "out"],
    ["low", "high", "stride", "is_wide"],
    1,
    f"""char* place = (char*){_ADDRESS} + blockIdx.x * stride;
    const int amount = ((int*)amounts)[blockIdx.x];
    if (is_wide) *(long long*)place -= amount; else *(int*)place -= amount;""",
)


class Difference(NamedTuple):
    """The host's integers, less amounts that only the device knows.

    Amount number i is subtracted from `values[start + i * step]`.
    """

    values: np.ndarray  # flat, in 32 or 64 bits
    amounts: mx.array  # in 32 bits
    start: int = 0
    step: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def as_array(self) -> mx.array:
        array = mx.array(self.values)
        array[self.start : len(self.amounts) * self.step : self.step] -= self.amounts
        return array


class Pinned(NamedTuple):
    """An array and its device address.

    The address is valid while the array is alive and the host does not read it. A read by the host
    makes MLX move the buffer.
    """

    array: mx.array
    address: int


def lay_out(program: Program, keep_all: bool = False) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset in the arena, and the arena's size.

    Buffers are placed first-fit. Unless `keep_all` is set, a buffer's memory is reused after the
    last launch that takes the buffer.
    """
    uses = [program.inputs, *(launch.places for launch in program.launches), [program.output]]
    last_use = {place.buffer: time for time, places in enumerate(uses) for place in places}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # each live buffer's start, end and last use
    arena_bytes = _ALIGNMENT
    for time, places in enumerate(uses):
        live = [span for span in live if span[2] >= time]
        if keep_all:
            live = [(0, arena_bytes, time)]  # all of the arena so far
        for buffer, _ in places:
            if buffer.constant is None and buffer not in offsets:
                start = 0
                length = -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
                for begin, end, _ in sorted(live):
                    if start + length <= begin:
                        break
                    start = max(start, end)
                live.append((start, start + length, last_use[buffer]))
                offsets[buffer] = start
                arena_bytes = max(arena_bytes, start + length)
    return offsets, arena_bytes


def pin(arrays: Sequence[mx.array]) -> list[Pinned]:
    """Return each array with its address. A small non-contiguous array is copied first."""
    # Ask for each address twice. MLX makes a new copy of a non-contiguous argument each time that
    # it is passed, so the two addresses of such an array differ.
    addresses = _find_addresses([array for array in arrays for _ in range(2)])
    pinned = []
    for array, address, second_address in zip(arrays, addresses[::2], addresses[1::2], strict=True):
        if address != second_address:
            if array.nbytes > _MAX_COPIED_BYTES:
                raise Unsupported(f"its weight of shape {array.shape} is not contiguous")
            array = mx.contiguous(array)
            (address,) = _find_addresses([array])
        pinned.append(Pinned(array, address))
    return pinned


def write(array: mx.array, address: int) -> mx.array:
    """Copy `array` to `address`. The result is a dummy, and evaluating it runs the copy."""
    return _copy(_WRITE, array, (4,), mx.int32, address, array.nbytes)


def subtract(difference: Difference, address: int) -> mx.array:
    """Subtract the amounts from the values, which lie at `address`. The result is as `write`'s."""
    values, amounts, start, step = difference
    item_bytes = values.itemsize
    scalars = [*_halves(address + start * item_bytes), step * item_bytes, int(item_bytes == 8)]
    return _SUBTRACT([amounts], [(4,)], [mx.int32], scalars, (len(amounts), 1, 1))[0]


def read(address: int, tensor: Tensor, arena: mx.array) -> mx.array:
    """Copy the tensor at `address`, which lies in `arena`, to a new array."""
    _, shape, dtype = tensor
    return _copy(_READ, arena, shape, dtype, address, prod(shape) * dtype.size)


def upload(values: np.ndarray, arena: Pinned) -> mx.array:
    """Copy host values to a new device array, through an arena that no step is using."""
    driver.upload(values, arena.address)
    dtype = getattr(mx, values.dtype.name)
    result = _copy(_READ, arena.array, values.shape, dtype, arena.address, values.nbytes)
    mx.async_eval(result)
    return result


def download(array: mx.array, arena: Pinned) -> np.ndarray:
    """Copy an array's bytes to the host through the arena, so its buffer stays on the device."""
    mx.async_eval(write(array, arena.address))
    return driver.download(arena.address, array.nbytes)


def _find_addresses(arrays: list[mx.array]) -> list[int]:
    """Return each array's device address, as a kernel sees it."""
    num_arrays = len(arrays)
    shape = (_ADDRESSES_PER_LAUNCH,)
    padded = arrays + [mx.array(0)] * (-num_arrays % _ADDRESSES_PER_LAUNCH)
    groups = (
        padded[start : start + _ADDRESSES_PER_LAUNCH]
        for start in range(0, num_arrays, _ADDRESSES_PER_LAUNCH)
    )
    addresses = [_FIND_ADDRESSES(group, [shape], [mx.int64], [], (1, 1, 1))[0] for group in groups]
    return list(mx.concatenate(addresses).tolist()[:num_arrays]) if addresses else []


def _copy(
    kernel: Kernel, source: mx.array, shape: Shape, dtype: mx.Dtype, address: int, nbytes: int
) -> mx.array:
    """Launch `_WRITE` or `_READ` to copy `nbytes` to or from `address`."""
    grid = (nbytes // (16 * _COPY_THREADS) + 1, 1, 1)
    return kernel([source], [shape], [dtype], [*_halves(address), nbytes], grid)[0]


def _halves(address: int) -> tuple[int, int]:
    """Return an address as `low` and `high`, since scalar arguments are 32-bit signed integers."""
    return (address + 2**31) % 2**32 - 2**31, address >> 32
