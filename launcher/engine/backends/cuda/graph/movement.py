"""Lowering rules for operations that only move elements: views, joins, gathers and updates."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import mlx.core as mx

from launcher.engine.backends.cuda.graph.indices import Code, Index, combine
from launcher.engine.backends.cuda.graph.loop import Loop
from launcher.engine.backends.cuda.graph.tracing import Operation, Shape, Unsupported
from launcher.engine.backends.cuda.graph.values import (
    NeedsBuffer,
    Operand,
    Rule,
    Value,
    along,
    computed,
    offset,
    strides_of,
)

_MAX_SCATTERED = 32  # each element of the result is compared with every scattered index
# How SliceUpdate combines the old value with the update, in the order of MLX's enum.
_UPDATES = ("larger({0}, {1})", "smaller({0}, {1})", "{0} + {1}", "{0} * {1}", "{1}")


def strided(source: Value, shape: Shape, strides: Sequence[int], first: int = 0) -> Value:
    """Return a view of `source` with these strides, starting at element `first`."""
    axes: list[tuple[int, int]] = []  # (size, stride), innermost first, contiguous axes merged
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size > 1:
            axes.append((size, stride))
    contiguous = len(axes) < 2 and all(stride == 1 for _, stride in axes)
    if contiguous and prod(shape) == source.size:
        return source

    def compute(loop: Loop, index: Index) -> Code:
        source_index = Index(first)
        for size, stride in axes:
            index, coordinate = divmod(index, size)
            source_index += coordinate * stride
        return source.read(loop, source_index)

    window = first * source.dtype.size if contiguous else None
    return Value(prod(shape), source.dtype, [source], compute, is_view=True, window=window)


def broadcast(x: Operand, shape: Shape) -> Value:
    """Return a view of `x`, broadcast to `shape`."""
    padded_shape = (1,) * (len(shape) - len(x.shape)) + x.shape
    axes = zip(strides_of(padded_shape), padded_shape, strict=True)
    strides = [stride if size > 1 else 0 for stride, size in axes]
    return strided(x.value, shape, strides)


def _transpose(operation: Operation, x: Operand) -> Value:
    strides = strides_of(x.shape)
    return strided(x.value, operation.shape, [strides[axis] for axis in operation.arguments[0]])


def _slice(operation: Operation, x: Operand) -> Value:
    starts, _, steps = operation.arguments
    if min(steps) < 0:
        raise Unsupported("it reverses an axis")
    strides = strides_of(x.shape)
    first = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    strides = [step * stride for step, stride in zip(steps, strides, strict=True)]
    return strided(x.value, operation.shape, strides, first)


def _split(operation: Operation, x: Operand) -> list[Value]:
    cuts, axis = operation.arguments
    strides = strides_of(x.shape)
    parts = zip(operation.outputs, (0, *cuts), strict=True)
    return [strided(x.value, part.shape, strides, start * strides[axis]) for part, start in parts]


def _view(operation: Operation, x: Operand) -> Value:
    """Reinterpret the bytes of `x` as another dtype, which needs `x` to be in memory."""

    def compute(*_: object) -> Code:
        raise NeedsBuffer(x.value)

    return Value(prod(operation.shape), operation.dtype, [x.value], compute, is_view=True, window=0)


def _concatenate(operation: Operation, *operands: Operand) -> Value:
    """Read the element from every input, and select the input that the position falls in."""
    (axis,) = operation.arguments
    inputs = [x for x in operands if x.value.size]
    spans = list(pairwise(accumulate((x.shape[axis] for x in inputs), initial=0)))

    def compute(loop: Loop, index: Index) -> Code:
        outer, position, inner = along(index, operation.shape, axis)
        result = None
        for x, (start, end) in zip(inputs, spans, strict=True):
            inside, local_position = _within(loop, position, start, end)
            part = x.read(loop, offset(outer, local_position, inner, x.shape, axis))
            result = loop.let(x.dtype, "{} ? {} : {}", inside, part, result) if result else part
        assert result is not None
        return result

    return computed(operation, inputs, compute)


def _slice_update(operation: Operation, x: Operand, update: Operand) -> Value:
    """Combine `x` with `update` inside the slice, and keep `x` outside it."""
    kind, starts, _, steps = operation.arguments
    if set(steps) != {1} or not update.value.size:
        raise Unsupported("it updates a slice that is empty or has gaps")

    def compute(loop: Loop, index: Index) -> Code:
        covered = Code("true")
        update_index = index
        for axis, size in enumerate(x.shape):
            if update.shape[axis] >= size:
                continue
            shape = update.shape[:axis] + x.shape[axis:]
            outer, position, inner = along(update_index, shape, axis)
            inside, local_position = _within(
                loop, position, starts[axis], starts[axis] + update.shape[axis]
            )
            covered = combine("{} && {}", covered, inside)
            update_index = (outer * update.shape[axis] + local_position) * prod(
                shape[axis + 1 :]
            ) + inner
        parts = x.read(loop, index), update.read(loop, update_index), covered
        return loop.let(x.dtype, f"{{2}} ? {_UPDATES[kind]} : {{0}}", *parts)

    return computed(operation, (x, update), compute)


def _gather(operation: Operation, x: Operand, *indices: Operand) -> Value:
    """Lower indexing by arrays, with one index array for each of the gathered axes."""
    axes, sizes = operation.arguments
    strides = strides_of(x.shape)
    if any(sizes[axis] != 1 for axis in axes):
        raise Unsupported("it gathers ranges")

    def compute(loop: Loop, index: Index) -> Code:
        source_index = Index()
        for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
            index, coordinate = divmod(index, size)
            source_index += coordinate * stride
        for axis, index_array in zip(axes, indices, strict=True):
            position = _clamped_index(loop, index_array.read(loop, index), x.shape[axis])
            source_index += position * strides[axis]
        return x.read(loop, source_index)

    return computed(operation, (x, *indices), compute)


def gather_axis(operation: Operation, x: Operand, indices: Operand) -> Value:
    """Lower `take_along_axis`."""
    axis = operation.arguments[-1]

    def compute(loop: Loop, index: Index) -> Code:
        outer, _, inner = along(index, indices.shape, axis)
        position = _clamped_index(loop, indices.read(loop, index), x.shape[axis])
        return x.read(loop, offset(outer, position, inner, x.shape, axis))

    return computed(operation, (x, indices), compute)


def _scatter_axis(operation: Operation, x: Operand, indices: Operand, updates: Operand) -> Value:
    """Lower `put_along_axis`: each element checks every index in its row for a match."""
    overwrites, axis = operation.arguments
    if indices.shape[axis] > _MAX_SCATTERED:
        raise Unsupported(f"it scatters {indices.shape[axis]} numbers into a row")
    template = f"{{2}} == {{3}} ? {'{1}' if overwrites else '{0} + {1}'} : {{0}}"

    def compute(loop: Loop, index: Index) -> Code:
        outer, position, inner = along(index, x.shape, axis)
        result = x.read(loop, index)
        for number in range(indices.shape[axis]):
            source = offset(outer, Index(number), inner, indices.shape, axis)
            target = _clamped_index(loop, indices.read(loop, source), x.shape[axis])
            parts = result, updates.read(loop, source), target.code, position.code
            result = loop.let(x.dtype, template, *parts)
        return result

    return computed(operation, (x, indices, updates), compute)


def _within(loop: Loop, position: Index, start: int, end: int) -> tuple[Code, Index]:
    """Return whether `position` is in [start, end), and its distance from `start`.

    Outside the range the distance is 0, so it is always safe to read at.
    """
    inside = loop.let(mx.bool_, f"{{}} - {start}u < {end - start}u", position.code)
    return inside, loop.index(end - start, f"{{}} ? {{}} - {start}u : 0", inside, position.code)


def _clamped_index(loop: Loop, raw_index: Code, size: int) -> Index:
    """Wrap a negative index that was read from an array, and clamp it to [0, size)."""
    return loop.index(size, f"position({{}}, {size})", raw_index)


_RESHAPES = ("Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims")
RULES: dict[str, Rule] = {
    **dict.fromkeys((*_RESHAPES, "Copy", "StopGradient", "Full"), lambda _, x: x.value),
    "Depends": lambda operation, *inputs: [x.value for x in inputs[: len(operation.outputs)]],
    "Broadcast": lambda operation, x: broadcast(x, operation.shape),
    "Transpose": _transpose,
    "Slice": _slice,
    "Split": _split,
    "View": _view,
    "Concatenate": _concatenate,
    "SliceUpdate": _slice_update,
    "Gather": _gather,
    "GatherAxis": gather_axis,
    "ScatterAxis": _scatter_axis,
}
