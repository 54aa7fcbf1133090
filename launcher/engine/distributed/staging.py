"""Moving a decode step's small arrays between the links and the device.

On CUDA the ring works on the host, in managed memory. MLX moves an array there to send it, and
later gives that buffer to a kernel, so its pages would fault on both sides in every step. A
replayer can copy to and from the device without that.
"""

import mlx.core as mx
import numpy as np

from launcher.engine.model.backend import GraphRunner
from launcher.settings.sizes import KIB

_APART_BYTES = 32 * KIB  # MLX reuses a buffer only for a size that is nearer than this
_MOST_BYTES = 2048 * KIB  # a prompt's chunk is larger, and takes far longer than its faults


class Staging:
    def __init__(self, replay: GraphRunner | None) -> None:
        self._replay = replay
        self._outbox = mx.array(np.zeros(_MOST_BYTES if replay else 0, np.uint8))

    def tokens(self, tokens: list[int]) -> mx.array:
        values = np.array(tokens, np.uint32)
        return self._replay.upload(values) if self._replay else mx.array(values)

    def to_device(self, received: mx.array) -> mx.array:
        """Bytes. The copy is made longer, so that it never takes the buffer of the next ones."""
        if not self._replay or received.nbytes > _MOST_BYTES:
            return received
        longer = np.concatenate([np.asarray(received), np.zeros(_APART_BYTES, np.uint8)])
        return self._replay.upload(longer)[: len(received)]

    def to_host(self, array: mx.array) -> mx.array:
        """The array or its bytes, which are good until the next call."""
        if not self._replay or array.nbytes > _MOST_BYTES:
            mx.eval(array)
            return array
        np.asarray(self._outbox)[: array.nbytes] = self._replay.download(array)
        with mx.stream(mx.cpu):
            return self._outbox[: array.nbytes]
