"""Operations over a whole axis: sums and extremes, softmax, sorting and small matrix products."""

from collections.abc import Sequence
from math import inf, prod

import mlx.core as mx

from launcher.engine.backends.cuda.graph.indices import Code, Index
from launcher.engine.backends.cuda.graph.loop import Loop, literal, register_type
from launcher.engine.backends.cuda.graph.movement import broadcast, gather_axis, strided
from launcher.engine.backends.cuda.graph.tracing import Operation, Unsupported
from launcher.engine.backends.cuda.graph.values import (
    Compute,
    NeedsBuffer,
    Operand,
    Rule,
    Value,
    computed,
    strides_of,
)

_SERIAL = 16  # a thread folds up to this many numbers by itself
_MAX_SORTED = 2048  # each key is compared with every other
_MAX_MATRIX = 1 << 21  # a router's. It is read again for each row, so cuBLAS wins on larger ones.

Fold = tuple[str, float]  # how two numbers are joined, and the number that changes nothing
SUM, MAX = ("{} + {}", 0.0), ("larger({}, {})", -inf)
_FOLDS = (
    ("{} && {}", 1.0),
    ("{} || {}", 0.0),
    SUM,
    ("{} * {}", 1.0),
    ("smaller({}, {})", inf),
    MAX,
)


def folded(
    inputs: Sequence[Value],
    rows: int,
    width: int,
    fold: Fold,
    term: Compute,
    dtype: mx.Dtype = mx.float32,
) -> Value:
    """One number of `dtype` for each row of terms. Floats are joined in 32 bits."""
    (template, start), is_float = fold, register_type(dtype) == "float"
    if not width or (width > _SERIAL and not is_float):
        raise Unsupported(f"it reduces {width} numbers of {dtype}")

    def compute(loop: Loop, row: Index) -> Code:
        if width <= _SERIAL:
            total, *rest = (term(loop, row * width + at) for at in range(width))
            for code in rest:
                total = loop.let(mx.float32 if is_float else dtype, template, total, code)
        elif row.code.lanes:
            raise NeedsBuffer(value)
        else:
            terms = term(loop, row * width + loop.lane(width))
            total = loop.reduce(terms, width, template, literal(start))
        return loop.let(dtype, "{}", total)

    value = Value(rows, dtype, inputs, compute, rows=rows if width > _SERIAL else 0)
    return value


def _reduce(operation: Operation, x: Operand) -> Value:
    (kind, axes), strides = operation.arguments, strides_of(x.shape)
    order = sorted(range(len(x.shape)), key=lambda axis: axis in axes)
    moved = strided(x.value, tuple(x.shape[a] for a in order), [strides[a] for a in order])
    rows, width = prod(operation.shape), prod(x.shape[axis] for axis in axes)
    return folded([moved], rows, width, _FOLDS[kind], moved.read, operation.dtype)


def _softmax(operation: Operation, x: Operand) -> Value:
    rows, width = prod(x.shape[:-1]), x.shape[-1]
    peak = folded([x.value], rows, width, MAX, x.read)

    def weight(loop: Loop, index: Index) -> Code:
        top = peak.read(loop, divmod(index, width)[0])
        return loop.let(mx.float32, "expf({} - {})", x.read(loop, index), top)

    mass = folded([x.value, peak], rows, width, SUM, weight)

    def compute(loop: Loop, index: Index) -> Code:
        total = mass.read(loop, divmod(index, width)[0])
        return loop.let(operation.dtype, "{} / {}", weight(loop, index), total)

    return computed(operation, (x, peak, mass), compute)


def _argsort(operation: Operation, x: Operand) -> Value:
    """Stable. It also partitions, as MLX's own sort does on CUDA."""
    width = x.shape[operation.arguments[-1]]
    if width > _MAX_SORTED or width != prod(x.shape[operation.arguments[-1] :]):
        raise Unsupported(f"it sorts axis {operation.arguments[-1]} of an array of {x.shape}")

    def compute(loop: Loop, index: Index) -> Code:
        row, at = divmod(index, width)
        if row.code.lanes:
            raise NeedsBuffer(value)
        if (key := ("sorted", value, row.key)) not in loop.known:
            keys = x.read(loop, row * width + loop.lane(width))
            loop.known[key] = loop.sort(keys, x.dtype, width)
        return loop.let(mx.uint32, "{}[{}]", loop.known[key], at.code)

    value = Value(x.value.size, mx.uint32, [x.value], compute, rows=x.value.size // width)
    return value


def _sort(operation: Operation, x: Operand) -> Value:
    return gather_axis(operation, x, Operand(_argsort(operation, x), x.shape))


def matmul(operation: Operation, a: Operand, b: Operand, added: Operand | None = None) -> Value:
    if b.value.size > _MAX_MATRIX:
        raise Unsupported(f"none of our kernels takes its matrix of shape {b.shape}")
    *batch, inner, columns = b.shape
    shape = (*operation.shape, inner)
    left = broadcast(Operand(a.value, (*a.shape[:-1], 1, inner)), shape)
    right = strided(b.value, shape, [*strides_of(b.shape)[: len(batch)], 0, 1, columns])

    def term(loop: Loop, index: Index) -> Code:
        return loop.let(mx.float32, "{} * {}", left.read(loop, index), right.read(loop, index))

    if added is None:
        return folded([left, right], prod(operation.shape), inner, SUM, term, operation.dtype)
    product = folded([left, right], prod(operation.shape), inner, SUM, term)
    alpha, beta = map(literal, operation.arguments)

    def compute(loop: Loop, index: Index) -> Code:
        parts = alpha, product.read(loop, index), beta, added.read(loop, index)
        return loop.let(operation.dtype, "{} * {} + {} * {}", *parts)

    return computed(operation, (product, added), compute)


RULES: dict[str, Rule] = {
    "Reduce": _reduce,
    "Softmax": _softmax,
    **dict.fromkeys(("ArgSort", "ArgPartition"), _argsort),
    **dict.fromkeys(("Sort", "Partition"), _sort),
    **dict.fromkeys(("Matmul", "AddMM"), matmul),
}
