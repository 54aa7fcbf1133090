"""How far a replayed step is from the plain one.

Their logits cannot tell: over many layers of experts, one different rounding can grow until nothing
is alike. So they are compared at the inputs of each of our kernels, and the plain step goes on from
the outputs that the kernel had in the graph.
"""

from collections.abc import Sequence
from itertools import count
from math import inf

import mlx.core as mx

from launcher.engine.backends.cuda.graph.captured_graph import Argument, CapturedGraph, as_array
from launcher.engine.backends.cuda.graph.lowering import Program
from launcher.engine.backends.cuda.graph.tracing import Shape, Step, replaced
from launcher.engine.backends.cuda.kernel import Kernel


def compare(step: Step, program: Program, arguments: Sequence[Argument]) -> tuple[mx.array, float]:
    """The program's result, and its largest relative error. Our kernels run only once."""
    recording = CapturedGraph(program, None, keep_all=True)
    result = recording(*arguments)
    launches = {launch.call: launch for launch in program.launches}
    errors, calls = list[mx.array](), count()

    def from_graph(
        kernel: Kernel,
        inputs: Sequence[mx.array],
        shapes: Sequence[Shape],
        dtypes: Sequence[mx.Dtype],
        *_: object,
        **__: object,
    ) -> list[mx.array]:
        kinds = [(each.shape, each.dtype) for each in inputs] + [*zip(shapes, dtypes, strict=True)]
        launch = launches.get(next(calls))
        if launch is None or launch.kernel.definition != kernel.definition:
            errors.append(mx.array(inf if launch else 0.0))  # with none, its outputs are not used
            return [mx.zeros(*kind) for kind in kinds[len(inputs) :]]
        held = [recording.peek(p, *kind) for p, kind in zip(launch.places, kinds, strict=True)]
        errors.extend(
            relative_error(a, b) for a, b in zip(held, inputs, strict=False) if a is not None
        )
        return held[len(inputs) :]

    with replaced(Kernel, "__call__", from_graph):
        errors.append(relative_error(result, step(*map(as_array, arguments))))
    return result, float(mx.stack(errors).max().item())


def relative_error(actual: mx.array, expected: mx.array) -> mx.array:
    """In norm, of the median row, since a tie between two experts may go either way."""
    if not expected.size:
        return mx.array(0.0)
    rows = expected.shape[0] if expected.ndim else 1
    actual, expected = (each.astype(mx.float32).reshape(rows, -1) for each in (actual, expected))
    # A kernel may leave part of an output unwritten. Both then hold the same bits, of any kind.
    same = actual.view(mx.uint32) == expected.view(mx.uint32)
    distances = mx.linalg.norm(mx.where(same, 0, actual - expected), axis=-1)
    errors = mx.where(distances == 0, 0, distances / mx.linalg.norm(expected, axis=-1))
    return mx.sort(mx.where(mx.isnan(errors), inf, errors))[(rows - 1) // 2]
