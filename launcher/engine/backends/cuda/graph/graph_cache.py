"""Capture a step once for each shape of its arguments, and replay the graph from then on."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.context import DriverError
from launcher.engine.backends.cuda.graph.captured_graph import Argument, CapturedGraph, as_array
from launcher.engine.backends.cuda.graph.comparison import compare, relative_error
from launcher.engine.backends.cuda.graph.lowering import Program, lower
from launcher.engine.backends.cuda.graph.memory import Pinned, download, upload
from launcher.engine.backends.cuda.graph.tracing import Step, Unsupported, trace
from launcher.engine.model.weights import dtype_name

FALLBACK_WARNING = "A decode step runs slower, not as one CUDA graph, because %s."

_MAX_GRAPHS = 64
_TOLERANCE = 0.05  # relative error in norm; rounding to bfloat16 gives about 0.01

log = logging.getLogger("launcher")


class GraphCache:
    """Calls `step`, a function from arrays to one array, by replaying CUDA graphs.

    The step's Python runs only at capture. So whatever else it reads must never change, and it may
    write memory only through a `Kernel`. Keyword arguments are static: each value gets its own
    graph. A shape that cannot be captured runs under `mx.compile`, or as it is if the step
    `calls_host`: only the Python of a `call_host` runs at every replay.

    A call submits the work and does not wait. Pass an argument that the host makes as a NumPy
    array: MLX would put it in managed memory, whose pages fault on the device.
    """

    def __init__(self, step: Step, fuse: bool = True, calls_host: bool = False) -> None:
        self.fallback_reasons: list[str] = []  # why some shapes fall back to `mx.compile`
        self._step = step
        self._fuse = fuse
        self._compiled = step if calls_host else mx.compile(step)
        self._graphs: dict[Hashable, CapturedGraph | None] = {}
        self._arena: Pinned | None = None
        self._is_trusted = True

    @property
    def has_graphs(self) -> bool:
        return any(self._graphs.values())

    def __call__(self, *arguments: Argument, **static_args: Hashable) -> mx.array:
        graph = self.get_or_capture(*arguments, **static_args)
        if graph:
            return graph(*arguments)
        return self._compiled(*map(as_array, arguments), **static_args)

    def upload(self, values: np.ndarray) -> mx.array:
        """Like `mx.array`, but give device memory if the values fit through the graphs' arena."""
        if self._arena and values.nbytes <= self._arena.array.nbytes:
            return upload(values, self._arena)
        return mx.array(values)

    def download(self, array: mx.array) -> np.ndarray:
        """Return an array's bytes. Copying through the arena keeps its buffer on the device."""
        if self._arena and array.nbytes <= self._arena.array.nbytes:
            return download(array, self._arena)
        return np.array(array.view(mx.uint8)).ravel()

    def check(
        self, fresh_arguments: Callable[[], Sequence[Argument]], **static_args: Hashable
    ) -> None:
        """Compare a graph with the eager step, and stop using graphs if they differ.

        Each call of `fresh_arguments` must return arguments for the same sequences, preferably
        four, on state that no step has changed.
        """
        arguments = fresh_arguments()
        graph = self.get_or_capture(*arguments, **static_args)
        if not graph:
            return
        program = self._lower(arguments, static_args)
        result, error = compare(partial(self._step, **static_args), program, arguments)
        # `compare` gives every value its own memory. The real graph reuses memory, so run that
        # graph too: only there would a race show.
        error = max(error, relative_error(graph(*fresh_arguments()), result).item())
        if error > _TOLERANCE:
            self._is_trusted = False
            self._graphs = {}
            self._arena = None
            self._note_fallback(f"its values differ from the plain step's by {error:.0%}")

    def get_or_capture(self, *arguments: Argument, **static_args: Hashable) -> CapturedGraph | None:
        """Return the graph for these shapes, capturing it if it is new, or None if that fails.

        Graphs share one arena as long as they fit in it, so capture the largest first.
        """
        signature = [(argument.shape, dtype_name(argument.dtype)) for argument in arguments]
        key = (*signature, *static_args.items())
        if self._is_trusted and key not in self._graphs:
            try:
                if len(self._graphs) >= _MAX_GRAPHS:
                    raise Unsupported(f"it has more than {_MAX_GRAPHS} shapes")
                graph = CapturedGraph(self._lower(arguments, static_args), self._arena)
                self._graphs[key] = graph
                self._arena = graph.arena
            except (Unsupported, DriverError) as reason:
                self._graphs[key] = None
                self._note_fallback(str(reason))
        return self._graphs.get(key)

    def _lower(self, arguments: Sequence[Argument], static_args: dict[str, Hashable]) -> Program:
        arrays = [as_array(argument) for argument in arguments]
        return lower(trace(partial(self._step, **static_args), arrays), self._fuse)

    def _note_fallback(self, reason: str) -> None:
        """Record and log a reason for not using a graph, once."""
        if reason not in self.fallback_reasons:
            self.fallback_reasons.append(reason)
            log.warning(FALLBACK_WARNING, reason)
