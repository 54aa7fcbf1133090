"""A step that is traced once for each shape of its arguments, and replayed from then on."""

import sys
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.replay.driver import DriverError
from launcher.engine.backends.cuda.replay.lowering import lower
from launcher.engine.backends.cuda.replay.memory import Pinned
from launcher.engine.backends.cuda.replay.recording import Argument, Recording
from launcher.engine.backends.cuda.replay.tracing import Unsupported, trace

Step = Callable[..., mx.array]

_MAX_GRAPHS = 64
# Of a row's logits, in norm. Rounding alone gives a few hundredths, and a wrong step about 1.
_TOLERANCE = 0.15


def padded_rows(rows: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, 32 and so on, so that few graphs are needed."""
    unit = 1 << max((rows - 1).bit_length() - 2, 0)
    return -(-rows // unit) * unit


class Replay:
    """Calls `step`, which takes arrays and gives one, without running its Python.

    Whatever else it reads must never change, and it may write memory only through a `Kernel`.
    A call submits the work and does not wait. An argument that the host makes is best given as a
    NumPy array: MLX would put it in managed memory, whose pages fault on the device.
    """

    def __init__(self, step: Step, fuse: bool = True) -> None:
        self.refusals: list[str] = []  # why some shapes run under `mx.compile`
        self._step, self._fuse, self._compiled = step, fuse, mx.compile(step)
        self._recordings: dict[object, Recording | None] = {}
        self._arena: Pinned | None = None
        self._trusted = True

    def __call__(self, *arguments: Argument) -> mx.array:
        if recording := self._recording(arguments):
            return recording(*arguments)
        return self._compiled(*map(_as_array, arguments))

    def prepare(self, *arguments: Argument) -> bool:
        """Build the graph for these shapes, run nothing, and say whether there is one. Graphs share
        the arena while they fit in it, so the largest should come first."""
        return self._recording(arguments) is not None

    def check(self, plain: list[Argument], replayed: list[Argument]) -> None:
        """Stop replaying unless the graph gives what `step` gives. The two lists describe equal
        rows, each with state of its own."""
        expected = self._step(*map(_as_array, plain)).astype(mx.float32)
        mx.eval(expected)
        if recording := self._recording(tuple(replayed)):
            difference = recording(*replayed).astype(mx.float32) - expected
            errors = mx.linalg.norm(difference, axis=-1) / mx.linalg.norm(expected, axis=-1)
            # A tie between two experts may go either way, so half of the rows may differ.
            error = float(np.sort(np.array(errors).ravel())[(errors.size - 1) // 2])
            if not error <= _TOLERANCE:
                self._trusted, self._recordings, self._arena = False, {}, None
                self._refuse(f"its logits differ from the plain step's by {error:.0%}")

    def _recording(self, arguments: tuple[Argument, ...]) -> Recording | None:
        key = tuple((each.shape, str(each.dtype).rpartition(".")[2]) for each in arguments)
        if self._trusted and key not in self._recordings:
            try:
                self._recordings[key] = self._record([_as_array(each) for each in arguments])
            except (Unsupported, DriverError) as reason:
                self._recordings[key] = None
                self._refuse(str(reason))
        return self._recordings.get(key)

    def _record(self, arrays: list[mx.array]) -> Recording:
        if len(self._recordings) >= _MAX_GRAPHS:
            raise Unsupported(f"it has more than {_MAX_GRAPHS} shapes")
        recording = Recording(lower(trace(self._step, arrays), self._fuse), self._arena)
        self._arena = recording.arena
        return recording

    def _refuse(self, reason: str) -> None:
        if reason not in self.refusals:
            self.refusals.append(reason)
            print(
                f"Warning: a decode step runs slower, not as one CUDA graph, because {reason}.",
                file=sys.stderr,
            )


def _as_array(argument: Argument) -> mx.array:
    return argument if isinstance(argument, mx.array) else mx.array(argument)
