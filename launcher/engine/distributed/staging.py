"""Copy a decode step's small arrays between the network and the device.

On CUDA, MLX's ring works on the host, in managed memory. MLX moves an array there to send it, and
later gives that buffer to a kernel, so its pages would fault on both the host and the device in
every step. A graph runner's `upload` and `download` copy without such faults.
"""

import mlx.core as mx
import numpy as np

from launcher.engine.model.backend import GraphRunner
from launcher.settings.sizes import KIB

_PADDING_BYTES = 32 * KIB  # MLX reuses a buffer only if the sizes differ by less than this
_MAX_BYTES = 2048 * KIB  # a prefill chunk is larger, and takes far longer than its faults


class Staging:
    """Copies arrays through the graph runner. Without one, arrays are used as they are."""

    def __init__(self, graph_runner: GraphRunner | None) -> None:
        self._graph_runner = graph_runner
        self._send_buffer = mx.array(np.zeros(_MAX_BYTES if graph_runner else 0, np.uint8))

    def upload_tokens(self, tokens: list[int]) -> mx.array:
        values = np.array(tokens, np.uint32)
        return self._graph_runner.upload(values) if self._graph_runner else mx.array(values)

    def to_device(self, received: mx.array) -> mx.array:
        """Copy received bytes to the device.

        The copy is padded, so that it never takes the buffer that the next transfer would reuse.
        """
        if not self._graph_runner or received.nbytes > _MAX_BYTES:
            return received
        padded = np.concatenate([np.asarray(received), np.zeros(_PADDING_BYTES, np.uint8)])
        return self._graph_runner.upload(padded)[: len(received)]

    def to_host(self, array: mx.array) -> mx.array:
        """Return `array`, or a host copy of its bytes that is valid until the next call."""
        if not self._graph_runner or array.nbytes > _MAX_BYTES:
            mx.eval(array)
            return array
        np.asarray(self._send_buffer)[: array.nbytes] = self._graph_runner.download(array)
        with mx.stream(mx.cpu):
            return self._send_buffer[: array.nbytes]
