"""Measure how far a graph's values are from those of the eager step.

Comparing logits would not work: over many layers of experts, one different rounding can grow until
nothing is alike. So the two are compared at the inputs of each hand-written kernel, and the eager
step continues from the outputs that the kernel gave in the graph.
"""

from collections.abc import Sequence
from itertools import count
from math import inf

import mlx.core as mx

from launcher.engine.backends.cuda.graph.captured_graph import Argument, CapturedGraph, as_array
from launcher.engine.backends.cuda.graph.host_call import HostCall
from launcher.engine.backends.cuda.graph.lowering import Program
from launcher.engine.backends.cuda.graph.tracing import Shape, Step, replaced
from launcher.engine.backends.cuda.kernel import Kernel


def compare(step: Step, program: Program, arguments: Sequence[Argument]) -> tuple[mx.array, float]:
    """Return the program's result, and its largest relative error against the eager `step`.

    The hand-written kernels run only once, in the graph, since they may update state in place.
    """
    graph = CapturedGraph(program, None, keep_all=True)
    result = graph(*arguments)
    launches = {launch.call: launch for launch in program.launches}
    errors = list[mx.array]()
    call_numbers = count()

    def from_graph(
        kernel: Kernel | HostCall,
        inputs: Sequence[mx.array],
        shapes: Sequence[Shape],
        dtypes: Sequence[mx.Dtype],
        *_: object,
        **__: object,
    ) -> list[mx.array]:
        """Stand in for a kernel call: compare its inputs, and return the graph's outputs."""
        array_specs = [(array.shape, array.dtype) for array in inputs] + [
            *zip(shapes, dtypes, strict=True)
        ]
        launch = launches.get(next(call_numbers))
        if launch is None or launch.kernel.definition != kernel.definition:
            # A call with no launch was pruned from the trace, because its outputs are not used.
            errors.append(mx.array(inf if launch else 0.0))
            return [mx.zeros(*spec) for spec in array_specs[len(inputs) :]]
        graph_values = [
            graph.peek(place, *spec) for place, spec in zip(launch.places, array_specs, strict=True)
        ]
        errors.extend(
            relative_error(actual, expected)
            for actual, expected in zip(graph_values, inputs, strict=False)
            if actual is not None
        )
        return graph_values[len(inputs) :]

    with replaced(Kernel, "__call__", from_graph), replaced(HostCall, "__call__", from_graph):
        errors.append(relative_error(result, step(*map(as_array, arguments))))
    return result, float(mx.stack(errors).max().item())


def relative_error(actual: mx.array, expected: mx.array) -> mx.array:
    """Return the median over rows of the relative error in norm.

    The median ignores a row in which a tie between two experts went the other way.
    """
    if not expected.size:
        return mx.array(0.0)
    num_rows = expected.shape[0] if expected.ndim else 1
    actual, expected = (
        array.astype(mx.float32).reshape(num_rows, -1) for array in (actual, expected)
    )
    # A kernel may leave part of an output unwritten. Both arrays then hold the same garbage, which
    # may be NaN, so compare bits.
    same_bits = actual.view(mx.uint32) == expected.view(mx.uint32)
    distances = mx.linalg.norm(mx.where(same_bits, 0, actual - expected), axis=-1)
    errors = mx.where(distances == 0, 0, distances / mx.linalg.norm(expected, axis=-1))
    return mx.sort(mx.where(mx.isnan(errors), inf, errors))[(num_rows - 1) // 2]
