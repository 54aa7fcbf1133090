"""A step that is traced once for each shape of its arguments, and replayed from then on."""

import sys
from collections.abc import Sequence

import mlx.core as mx

from launcher.engine.backends.cuda.replay.comparison import compare
from launcher.engine.backends.cuda.replay.driver import DriverError
from launcher.engine.backends.cuda.replay.lowering import lower
from launcher.engine.backends.cuda.replay.memory import Pinned
from launcher.engine.backends.cuda.replay.recording import Argument, Recording
from launcher.engine.backends.cuda.replay.tracing import Step, Unsupported, trace

_MAX_GRAPHS = 64
_TOLERANCE = 0.05  # in norm; rounding to bfloat16 gives about a hundredth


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

    def check(self, arguments: Sequence[Argument], twin: Sequence[Argument]) -> None:
        """Stop replaying unless the graph computes what `step` does. Each of the two lists is run
        once. They describe equal rows, best four, and each list has state of its own."""
        if recording := self._recording(twin):
            arrays = [_as_array(each) for each in arguments]
            program = lower(trace(self._step, arrays), self._fuse)
            error = compare(self._step, program, arrays, recording(*twin))
            if not error <= _TOLERANCE:
                self._trusted, self._recordings, self._arena = False, {}, None
                self._refuse(f"its values differ from the plain step's by {error:.0%}")

    def _recording(self, arguments: Sequence[Argument]) -> Recording | None:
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
