"""A part of a step that cannot be captured. The graph is cut there, and the host runs that part."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from launcher.engine.backends.cuda.kernel import Dimensions


class HostCall:
    """A function of arrays whose Python runs at every replay. A trace treats it like a `Kernel`.

    Its result must have the shape and dtype of its first input.
    """

    definition = "a call to the host"

    def __init__(
        self, function: Callable[[Sequence[mx.array]], mx.array], inputs: Sequence[mx.array]
    ) -> None:
        self.function = function
        self.input_specs = [(array.shape, array.dtype) for array in inputs]

    def __call__(
        self,
        inputs: Sequence[mx.array],
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[mx.Dtype],
        scalars: Sequence[int],
        blocks: Dimensions,
    ) -> list[mx.array]:
        return [self.function(inputs)]


def call_host(
    function: Callable[[Sequence[mx.array]], mx.array], inputs: Sequence[mx.array]
) -> mx.array:
    """Return `function(inputs)`, in a way that a graph repeats at every replay."""
    like = inputs[0]
    return HostCall(function, inputs)(inputs, [like.shape], [like.dtype], [], (0, 0, 0))[0]
