"""Operations that only choose elements: views, joins, gathers and updates."""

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

_MAX_SCATTERED = 32
_UPDATES = ("larger({0}, {1})", "smaller({0}, {1})", "{0} + {1}", "{0} * {1}", "{1}")


def strided(source: Value, shape: Shape, strides: Sequence[int], first: int = 0) -> Value:
    axes: list[tuple[int, int]] = []  # from the innermost, with neighbours merged
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size > 1:
            axes.append((size, stride))
    contiguous = len(axes) < 2 and all(stride == 1 for _, stride in axes)
    if contiguous and prod(shape) == source.size:
        return source

    def compute(loop: Loop, index: Index) -> Code:
        at = Index(first)
        for size, stride in axes:
            index, digit = divmod(index, size)
            at += digit * stride
        return source.read(loop, at)

    window = first * source.dtype.size if contiguous else None
    return Value(prod(shape), source.dtype, [source], compute, is_view=True, window=window)


def broadcast(x: Operand, shape: Shape) -> Value:
    given = (1,) * (len(shape) - len(x.shape)) + x.shape
    strides = [stride * (n > 1) for stride, n in zip(strides_of(given), given, strict=True)]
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
    (cuts, axis), strides = operation.arguments, strides_of(x.shape)
    parts = zip(operation.outputs, (0, *cuts), strict=True)
    return [strided(x.value, part.shape, strides, start * strides[axis]) for part, start in parts]


def _view(operation: Operation, x: Operand) -> Value:
    def compute(*_: object) -> Code:
        raise NeedsBuffer(x.value)

    return Value(prod(operation.shape), operation.dtype, [x.value], compute, is_view=True, window=0)


def _concatenate(operation: Operation, *given: Operand) -> Value:
    (axis,), inputs = operation.arguments, [x for x in given if x.value.size]
    spans = list(pairwise(accumulate((x.shape[axis] for x in inputs), initial=0)))

    def compute(loop: Loop, index: Index) -> Code:
        outer, at, inner = along(index, operation.shape, axis)
        result = None
        for x, (start, end) in zip(inputs, spans, strict=True):
            inside, within = _within(loop, at, start, end)
            part = x.read(loop, offset(outer, within, inner, x.shape, axis))
            result = loop.let(x.dtype, "{} ? {} : {}", inside, part, result) if result else part
        assert result is not None
        return result

    return computed(operation, inputs, compute)


def _slice_update(operation: Operation, x: Operand, update: Operand) -> Value:
    kind, starts, _, steps = operation.arguments
    if set(steps) != {1} or not update.value.size:
        raise Unsupported("it updates a slice that is empty or has gaps")

    def compute(loop: Loop, index: Index) -> Code:
        covered, source = Code("true"), index
        for axis in (axis for axis, size in enumerate(x.shape) if update.shape[axis] < size):
            shape = update.shape[:axis] + x.shape[axis:]
            outer, at, inner = along(source, shape, axis)
            inside, within = _within(loop, at, starts[axis], starts[axis] + update.shape[axis])
            covered = combine("{} && {}", covered, inside)
            source = (outer * update.shape[axis] + within) * prod(shape[axis + 1 :]) + inner
        parts = x.read(loop, index), update.read(loop, source), covered
        return loop.let(x.dtype, f"{{2}} ? {_UPDATES[kind]} : {{0}}", *parts)

    return computed(operation, (x, update), compute)


def _gather(operation: Operation, x: Operand, *indices: Operand) -> Value:
    (axes, sizes), strides = operation.arguments, strides_of(x.shape)
    if any(sizes[axis] != 1 for axis in axes):
        raise Unsupported("it gathers ranges")

    def compute(loop: Loop, index: Index) -> Code:
        at = Index()
        for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
            index, digit = divmod(index, size)
            at += digit * stride
        for axis, chosen in zip(axes, indices, strict=True):
            at += _position(loop, chosen.read(loop, index), x.shape[axis]) * strides[axis]
        return x.read(loop, at)

    return computed(operation, (x, *indices), compute)


def gather_axis(operation: Operation, x: Operand, chosen: Operand) -> Value:
    axis = operation.arguments[-1]

    def compute(loop: Loop, index: Index) -> Code:
        outer, _, inner = along(index, chosen.shape, axis)
        at = _position(loop, chosen.read(loop, index), x.shape[axis])
        return x.read(loop, offset(outer, at, inner, x.shape, axis))

    return computed(operation, (x, chosen), compute)


def _scatter_axis(operation: Operation, x: Operand, chosen: Operand, updates: Operand) -> Value:
    replaces, axis = operation.arguments
    if chosen.shape[axis] > _MAX_SCATTERED:
        raise Unsupported(f"it scatters {chosen.shape[axis]} numbers into a row")
    template = f"{{2}} == {{3}} ? {'{1}' if replaces else '{0} + {1}'} : {{0}}"

    def compute(loop: Loop, index: Index) -> Code:
        outer, at, inner = along(index, x.shape, axis)
        result = x.read(loop, index)
        for number in range(chosen.shape[axis]):
            source = offset(outer, Index(number), inner, chosen.shape, axis)
            target = _position(loop, chosen.read(loop, source), x.shape[axis])
            parts = result, updates.read(loop, source), target.code, at.code
            result = loop.let(x.dtype, template, *parts)
        return result

    return computed(operation, (x, chosen, updates), compute)


def _within(loop: Loop, at: Index, start: int, end: int) -> tuple[Code, Index]:
    """Whether `at` is in a range, and its distance from the start, which is always safe to read."""
    inside = loop.let(mx.bool_, f"{{}} - {start}u < {end - start}u", at.code)
    return inside, loop.index(end - start, f"{{}} ? {{}} - {start}u : 0", inside, at.code)


def _position(loop: Loop, chosen: Code, size: int) -> Index:
    return loop.index(size, f"position({{}}, {size})", chosen)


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
