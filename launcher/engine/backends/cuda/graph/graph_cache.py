"""A step that is traced once for each shape of its arguments, and replayed from then on."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.graph.captured_graph import Argument, CapturedGraph, as_array
from launcher.engine.backends.cuda.graph.comparison import compare, relative_error
from launcher.engine.backends.cuda.graph.driver import DriverError
from launcher.engine.backends.cuda.graph.lowering import Program, lower
from launcher.engine.backends.cuda.graph.memory import Pinned, download, upload
from launcher.engine.backends.cuda.graph.tracing import Step, Unsupported, trace

SLOWER = "A decode step runs slower, not as one CUDA graph, because %s."

_MAX_GRAPHS = 64
_TOLERANCE = 0.05  # in norm; rounding to bfloat16 gives about a hundredth

log = logging.getLogger("launcher")


class GraphCache:
    """Calls `step`, which takes arrays and gives one, without running its Python.

    Whatever else it reads must never change, and it may write memory only through a `Kernel`.
    Keyword arguments are part of the shape. A call submits the work and does not wait. An argument
    that the host makes is best given as a NumPy array: MLX would put it in managed memory, whose
    pages fault on the device.
    """

    def __init__(self, step: Step, fuse: bool = True) -> None:
        self.refusals: list[str] = []  # why some shapes run under `mx.compile`
        self._step, self._fuse, self._compiled = step, fuse, mx.compile(step)
        self._recordings: dict[Hashable, CapturedGraph | None] = {}
        self._arena: Pinned | None = None
        self._trusted = True

    @property
    def has_graphs(self) -> bool:
        return any(self._recordings.values())

    def __call__(self, *arguments: Argument, **fixed: Hashable) -> mx.array:
        if recording := self.recording(*arguments, **fixed):
            return recording(*arguments)
        return self._compiled(*map(as_array, arguments), **fixed)

    def upload(self, values: np.ndarray) -> mx.array:
        """Like `mx.array`, but in device memory where the arena has room to pass them on."""
        if self._arena and values.nbytes <= self._arena.array.nbytes:
            return upload(values, self._arena)
        return mx.array(values)

    def download(self, array: mx.array) -> np.ndarray:
        if self._arena and array.nbytes <= self._arena.array.nbytes:
            return download(array, self._arena)
        return np.array(array.view(mx.uint8)).ravel()

    def check(self, fresh: Callable[[], Sequence[Argument]], **fixed: Hashable) -> None:
        """Stop replaying unless a graph computes what `step` does. Each call of `fresh` gives
        arguments for the same rows, best four, on state that no step has changed."""
        arguments = fresh()
        if not (recording := self.recording(*arguments, **fixed)):
            return
        program = self._lower(arguments, fixed)
        result, error = compare(partial(self._step, **fixed), program, arguments)
        # That graph kept every value. The one in use shares memory, where a race would show.
        error = max(error, relative_error(recording(*fresh()), result).item())
        if error > _TOLERANCE:
            self._trusted, self._recordings, self._arena = False, {}, None
            self._refuse(f"its values differ from the plain step's by {error:.0%}")

    def recording(self, *arguments: Argument, **fixed: Hashable) -> CapturedGraph | None:
        """The graph for these shapes, built if it is new. Graphs share the arena while they fit in
        it, so the largest should come first."""
        kinds = [(each.shape, str(each.dtype).rpartition(".")[2]) for each in arguments]
        key = (*kinds, *fixed.items())
        if self._trusted and key not in self._recordings:
            try:
                if len(self._recordings) >= _MAX_GRAPHS:
                    raise Unsupported(f"it has more than {_MAX_GRAPHS} shapes")
                recording = CapturedGraph(self._lower(arguments, fixed), self._arena)
                self._recordings[key], self._arena = recording, recording.arena
            except (Unsupported, DriverError) as reason:
                self._recordings[key] = None
                self._refuse(str(reason))
        return self._recordings.get(key)

    def _lower(self, arguments: Sequence[Argument], fixed: dict[str, Hashable]) -> Program:
        arrays = [as_array(each) for each in arguments]
        return lower(trace(partial(self._step, **fixed), arrays), self._fuse)

    def _refuse(self, reason: str) -> None:
        if reason not in self.refusals:
            self.refusals.append(reason)
            log.warning(SLOWER, reason)
