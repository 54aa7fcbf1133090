"""Arrays that exist only as a way to compute any of their elements, until a kernel needs one.

A value is flat, in row-major order. So reshaping changes the `Operand` and not its value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda.graph.indices import Code, Index
from launcher.engine.backends.cuda.graph.loop import BufferOffset, Loop
from launcher.engine.backends.cuda.graph.tracing import Operation, Shape

Compute = Callable[[Loop, Index], Code]


class NeedsBuffer(Exception):
    """This value cannot be computed inside the loop that reads it."""

    def __init__(self, value: "Value") -> None:
        self.value = value


@dataclass(eq=False, slots=True)
class Value:
    size: int
    dtype: mx.Dtype
    inputs: Sequence["Value"] = ()
    compute: Compute | None = None
    stored: BufferOffset | None = None
    is_view: bool = False  # it only picks elements, so keeping it would save nothing
    window: int | None = None  # it is the bytes of its input, from this one on
    rows: int = 0  # if a whole block must compute each row of it, their number
    readers: list["Value | None"] = field(default_factory=list)  # None is a launch

    def __post_init__(self) -> None:
        for value in self.inputs:
            value.readers.append(self)

    @property
    def place(self) -> BufferOffset | None:
        if self.stored is None and self.window is not None and (whole := self.inputs[0].place):
            return BufferOffset(whole.buffer, whole.offset + self.window)
        return self.stored

    def read(self, loop: Loop, index: Index) -> Code:
        if place := self.place:
            return loop.load(place, self.dtype, index)
        if (code := loop.known.get((self, index.key))) is None:
            assert self.compute is not None
            code = loop.known[self, index.key] = self.compute(loop, index)
        return code


class Operand(NamedTuple):
    value: Value
    shape: Shape

    @property
    def dtype(self) -> mx.Dtype:
        return self.value.dtype

    def read(self, loop: Loop, index: Index) -> Code:
        return self.value.read(loop, index)


# Takes an operation and its operands. Gives its output, or a list if it has several.
Rule = Callable[..., Value | list[Value]]


def computed(operation: Operation, inputs: Sequence[Operand | Value], compute: Compute) -> Value:
    values = [each.value if isinstance(each, Operand) else each for each in inputs]
    return Value(prod(operation.shape), operation.dtype, values, compute)


def strides_of(shape: Shape) -> list[int]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def along(index: Index, shape: Shape, axis: int) -> tuple[Index, Index, Index]:
    """An element's offsets over the axes before `axis`, on it, and over those after it."""
    rest, inner = divmod(index, prod(shape[axis + 1 :]))
    return *divmod(rest, shape[axis]), inner


def offset(outer: Index, at: Index, inner: Index, shape: Shape, axis: int) -> Index:
    """The inverse of `along`."""
    return (outer * shape[axis] + at) * prod(shape[axis + 1 :]) + inner
