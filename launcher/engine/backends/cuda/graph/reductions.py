"""Lowering rules for operations over a whole axis: reductions, softmax, sorts, small matmuls."""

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

_MAX_SERIAL_WIDTH = 16  # a row of up to this many elements is reduced by one thread
_MAX_SORTED = 2048  # the sort is quadratic: each key is compared with every other
# Enough elements for a router's matrix. The matrix is read again for each row of the input, so
# cuBLAS is faster on larger ones.
_MAX_MATRIX = 1 << 21

Reducer = tuple[str, float]  # the template that combines two numbers, and its identity element
SUM = ("{} + {}", 0.0)
MAX = ("larger({}, {})", -inf)
# In the order of MLX's Reduce::ReduceType.
_REDUCERS = (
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
    reducer: Reducer,
    term: Compute,
    dtype: mx.Dtype = mx.float32,
) -> Value:
    """Return the value that reduces each of `rows` rows of `width` terms to one `dtype` number.

    `term` generates the element at a flat index. Floats are accumulated in 32 bits.
    """
    template, identity = reducer
    is_float = register_type(dtype) == "float"
    if not width or (width > _MAX_SERIAL_WIDTH and not is_float):
        raise Unsupported(f"it reduces {width} numbers of {dtype}")

    def compute(loop: Loop, row: Index) -> Code:
        if width <= _MAX_SERIAL_WIDTH:
            total, *rest = (term(loop, row * width + position) for position in range(width))
            for code in rest:
                total = loop.let(mx.float32 if is_float else dtype, template, total, code)
        elif row.code.lanes:  # the block's threads want different rows
            raise NeedsBuffer(value)
        else:
            terms = term(loop, row * width + loop.lane(width))
            total = loop.reduce(terms, width, template, literal(identity))
        return loop.let(dtype, "{}", total)

    value = Value(rows, dtype, inputs, compute, rows=rows if width > _MAX_SERIAL_WIDTH else 0)
    return value


def _reduce(operation: Operation, x: Operand) -> Value:
    """Move the reduced axes last, then reduce each row."""
    kind, axes = operation.arguments
    strides = strides_of(x.shape)
    order = sorted(range(len(x.shape)), key=lambda axis: axis in axes)
    transposed = strided(
        x.value,
        tuple(x.shape[source_axis] for source_axis in order),
        [strides[source_axis] for source_axis in order],
    )
    rows = prod(operation.shape)
    width = prod(x.shape[axis] for axis in axes)
    return folded([transposed], rows, width, _REDUCERS[kind], transposed.read, operation.dtype)


def _softmax(operation: Operation, x: Operand) -> Value:
    rows = prod(x.shape[:-1])
    width = x.shape[-1]
    row_max = folded([x.value], rows, width, MAX, x.read)

    def weight(loop: Loop, index: Index) -> Code:
        largest = row_max.read(loop, divmod(index, width)[0])
        return loop.let(mx.float32, "expf({} - {})", x.read(loop, index), largest)

    row_sum = folded([x.value, row_max], rows, width, SUM, weight)

    def compute(loop: Loop, index: Index) -> Code:
        total = row_sum.read(loop, divmod(index, width)[0])
        return loop.let(operation.dtype, "{} / {}", weight(loop, index), total)

    return computed(operation, (x, row_max, row_sum), compute)


def _argsort(operation: Operation, x: Operand) -> Value:
    """Lower a stable argsort. It serves for argpartition too, as MLX's sort does on CUDA."""
    width = x.shape[operation.arguments[-1]]
    if width > _MAX_SORTED or width != prod(x.shape[operation.arguments[-1] :]):
        raise Unsupported(f"it sorts axis {operation.arguments[-1]} of an array of {x.shape}")

    def compute(loop: Loop, index: Index) -> Code:
        row, position = divmod(index, width)
        if row.code.lanes:  # the block's threads want different rows
            raise NeedsBuffer(value)
        key = ("sorted", value, row.key)
        if key not in loop.known:
            keys = x.read(loop, row * width + loop.lane(width))
            loop.known[key] = loop.sort(keys, x.dtype, width)
        return loop.let(mx.uint32, "{}[{}]", loop.known[key], position.code)

    value = Value(x.value.size, mx.uint32, [x.value], compute, rows=x.value.size // width)
    return value


def _sort(operation: Operation, x: Operand) -> Value:
    return gather_axis(operation, x, Operand(_argsort(operation, x), x.shape))


def matmul(operation: Operation, a: Operand, b: Operand, addend: Operand | None = None) -> Value:
    """Lower Matmul, or AddMM with `addend`, as one sum of products for each output element."""
    if b.value.size > _MAX_MATRIX:
        raise Unsupported(f"none of our kernels takes its matrix of shape {b.shape}")
    *batch, inner_size, columns = b.shape
    shape = (*operation.shape, inner_size)
    left = broadcast(Operand(a.value, (*a.shape[:-1], 1, inner_size)), shape)
    right = strided(b.value, shape, [*strides_of(b.shape)[: len(batch)], 0, 1, columns])

    def term(loop: Loop, index: Index) -> Code:
        return loop.let(mx.float32, "{} * {}", left.read(loop, index), right.read(loop, index))

    if addend is None:
        return folded([left, right], prod(operation.shape), inner_size, SUM, term, operation.dtype)
    product = folded([left, right], prod(operation.shape), inner_size, SUM, term)
    alpha, beta = map(literal, operation.arguments)

    def compute(loop: Loop, index: Index) -> Code:
        parts = alpha, product.read(loop, index), beta, addend.read(loop, index)
        return loop.let(operation.dtype, "{} * {} + {} * {}", *parts)

    return computed(operation, (product, addend), compute)


RULES: dict[str, Rule] = {
    "Reduce": _reduce,
    "Softmax": _softmax,
    **dict.fromkeys(("ArgSort", "ArgPartition"), _argsort),
    **dict.fromkeys(("Sort", "Partition"), _sort),
    **dict.fromkeys(("Matmul", "AddMM"), matmul),
}
