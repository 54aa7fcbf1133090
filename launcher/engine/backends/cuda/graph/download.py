"""Copy small results to the host while the device goes on with later work.

A plain read makes MLX move the array to managed memory. MLX later reuses that buffer, and the next
kernel that writes it stalls for 150 microseconds on a page fault.
"""

import weakref
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda import context
from launcher.engine.backends.cuda.graph import driver, memory
from launcher.engine.model.weights import dtype_name

_SLOT_BYTES = 64 * 1024


class _Slot(NamedTuple):
    """Host memory that kernels write directly, and the event that follows its latest write."""

    data: np.ndarray
    written: driver.Event


class Download(NamedTuple):
    """The host's copy of an array, which is ready once the work before it is done."""

    values: np.ndarray
    written: driver.Event

    def tolist(self) -> Any:
        self.written.wait()
        return self.values.tolist()


class Downloader:
    """Starts downloads. It keeps as many slots as were ever in use at once."""

    def __init__(self) -> None:
        self._free_slots: list[_Slot] = []

    def start(self, array: mx.array) -> Download | mx.array:
        """Start copying `array`, or return it as it is if it is too large for a slot."""
        if array.nbytes > _SLOT_BYTES:
            return array
        if not self._free_slots:
            self._free_slots.append(_Slot(context.page_locked_buffer(_SLOT_BYTES), driver.Event()))
        slot = self._free_slots.pop()
        values = np.ndarray(array.shape, dtype_name(array.dtype), slot.data)
        weakref.finalize(values, self._free_slots.append, slot)
        mx.async_eval(memory.write(array, slot.data.ctypes.data))
        slot.written.record()
        return Download(values, slot.written)
