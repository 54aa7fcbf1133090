"""Lazy values: arrays that exist only as code for any one element, until a kernel needs them.

A value is flat, in row-major order. A reshape therefore changes the `Operand`, not its value.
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
    """A value cannot be computed inside the loop that reads it, and must be stored first."""

    def __init__(self, value: "Value") -> None:
        self.value = value


@dataclass(eq=False, slots=True)
class Value:
    """An array of a traced step. `compute` generates the code for one element."""

    size: int
    dtype: mx.Dtype
    inputs: Sequence["Value"] = ()
    compute: Compute | None = None
    stored: BufferOffset | None = None  # set once the value has a buffer of its own
    is_view: bool = False  # a view only selects elements, so storing it would save nothing
    window: int | None = None  # for a contiguous view: its byte offset within its input
    rows: int = 0  # the number of rows, if each needs a whole thread block, as in a reduction
    # The values that are computed from this one. None stands for a kernel, or the step's caller.
    readers: list["Value | None"] = field(default_factory=list)

    def __post_init__(self) -> None:
        for value in self.inputs:
            value.readers.append(self)

    @property
    def place(self) -> BufferOffset | None:
        """Where the value lies in memory, or None if it is still only a formula."""
        if self.stored is None and self.window is not None:
            base = self.inputs[0].place
            if base:
                return BufferOffset(base.buffer, base.offset + self.window)
        return self.stored

    def read(self, loop: Loop, index: Index) -> Code:
        """Return the code for one element: a load if the value is in memory, else its formula."""
        if place := self.place:
            return loop.load(place, self.dtype, index)
        code = loop.known.get((self, index.key))
        if code is None:
            assert self.compute is not None
            code = self.compute(loop, index)
            loop.known[self, index.key] = code
        return code


class Operand(NamedTuple):
    """A value with the shape in which an operation sees it."""

    value: Value
    shape: Shape

    @property
    def dtype(self) -> mx.Dtype:
        return self.value.dtype

    def read(self, loop: Loop, index: Index) -> Code:
        return self.value.read(loop, index)


# A lowering rule takes an operation and its operands, and returns the output's value, or a list
# if there are several outputs.
Rule = Callable[..., Value | list[Value]]


def computed(operation: Operation, inputs: Sequence[Operand | Value], compute: Compute) -> Value:
    """Return the value of an operation's output, whose elements `compute` generates."""
    values = [source.value if isinstance(source, Operand) else source for source in inputs]
    return Value(prod(operation.shape), operation.dtype, values, compute)


def strides_of(shape: Shape) -> list[int]:
    """Return the row-major strides of `shape`, in elements."""
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def along(index: Index, shape: Shape, axis: int) -> tuple[Index, Index, Index]:
    """Split a flat index into its parts before `axis`, on `axis` and after `axis`."""
    rest, inner = divmod(index, prod(shape[axis + 1 :]))
    outer, position = divmod(rest, shape[axis])
    return outer, position, inner


def offset(outer: Index, position: Index, inner: Index, shape: Shape, axis: int) -> Index:
    """Join the three parts that `along` returns into a flat index."""
    return (outer * shape[axis] + position) * prod(shape[axis + 1 :]) + inner
