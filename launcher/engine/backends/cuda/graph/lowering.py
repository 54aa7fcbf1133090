"""From a trace to a list of launches.

Our own kernels are launched as they are. Whatever lies between two of them becomes one generated
kernel where it can, which also keeps those of its values that a later one needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from math import prod
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda.graph import elementwise, layers, movement, reductions
from launcher.engine.backends.cuda.graph.loop import MAX_LANES, Buffer, BufferOffset, Loop, literal
from launcher.engine.backends.cuda.graph.tracing import Operation, Tensor, Trace, Unsupported
from launcher.engine.backends.cuda.graph.values import NeedsBuffer, Operand, Value
from launcher.engine.backends.cuda.kernel import Dimensions, Kernel

_RULES = {**elementwise.RULES, **movement.RULES, **reductions.RULES, **layers.RULES}
_MAX_DEPTH = 48  # of operations fused in a chain
_AHEAD = 3  # kernels whose inputs may be computed early
_MAX_THREADS, _PLAIN_WIDTH = 1024, 256
_ALIGNMENT = 16  # our kernels load this many bytes at once


class Launch(NamedTuple):
    kernel: Kernel
    places: Sequence[BufferOffset]
    scalars: Sequence[int]
    blocks: Dimensions
    call: int | None = None  # which of the step's calls of a kernel it is; None if generated


@dataclass(frozen=True)
class Program:
    inputs: list[BufferOffset]
    launches: list[Launch]
    output: BufferOffset
    result: Tensor  # the output's shape and type


def lower(trace: Trace, fuse: bool) -> Program:
    """Without `fuse`, every operation that computes is a launch of its own."""
    values = {tensor.name: _given(tensor) for tensor in trace.inputs}
    given = list(map(_allot, values.values()))
    values |= {name: _constant(array) for name, array in trace.constants.items()}
    steps = [(op, *_apply(op, values)) for op in trace.operations]
    output = values[trace.outputs[0].name]
    output.readers.append(None)
    schedule, depths = _Schedule(), dict[Value, int]()
    needs = [inputs for operation, inputs, _ in steps if operation.name == "Kernel"]
    for operation, inputs, outputs in steps:
        if operation.name == "Kernel":
            kernel, scalars, blocks, call = operation.arguments
            needs = needs[1:]
            if not all(map(_is_aligned, inputs)):  # that launch may save the next kernels theirs
                schedule.store([*inputs, *filter(_is_ready, chain(*needs[:_AHEAD]))])
            places = [*schedule.store(inputs), *map(_allot, outputs)]
            schedule.launches.append(Launch(kernel, places, scalars, blocks, call))
            continue
        depth = max((depths.get(value, 0) for value in inputs if not value.stored), default=0)
        for value in (value for value in outputs if value not in inputs):
            depths[value] = depth + (not value.is_view)
            if not value.is_view and (not fuse or depth >= _MAX_DEPTH):
                schedule.store([value])
    (place,) = schedule.store([output])
    return Program(given, schedule.launches, place, trace.outputs[0])


def _apply(operation: Operation, values: dict[str, Value]) -> tuple[list[Value], list[Value]]:
    inputs = [Operand(values[name], shape) for name, shape, _ in operation.inputs]
    if operation.name == "Kernel":
        outputs = [_given(tensor) for tensor in operation.outputs]
        for each in inputs:
            each.value.readers.append(None)
    elif rule := _RULES.get(operation.name):
        if any(each.value.size >> 32 for each in inputs):
            raise Unsupported(f"its {operation.name} reads more than 2^32 elements")
        given = rule(operation, *inputs)
        outputs = given if isinstance(given, list) else [given]
    else:
        raise Unsupported(f"it uses MLX's {operation.name}")
    values.update(zip((tensor.name for tensor in operation.outputs), outputs, strict=True))
    return [each.value for each in inputs], outputs


def _given(tensor: Tensor) -> Value:
    return Value(prod(tensor.shape), tensor.dtype)


def _allot(value: Value) -> BufferOffset:
    value.stored = BufferOffset(Buffer(value.size * value.dtype.size))
    return value.stored


def _constant(array: mx.array) -> Value:
    if array.ndim:
        return Value(array.size, array.dtype, stored=BufferOffset(Buffer(array.nbytes, array)))
    return Value(1, array.dtype, (), lambda *_: literal(array.item(), array.dtype), is_view=True)


class _Schedule:
    def __init__(self) -> None:
        self.launches: list[Launch] = []

    def store(self, values: Sequence[Value]) -> list[BufferOffset]:
        """Where these values are, after a launch that computes those that are nowhere yet."""
        while missing := [value for value in dict.fromkeys(values) if not _is_aligned(value)]:
            try:
                self._generate(missing)
            except NeedsBuffer as need:
                self.store([need.value])
        return [place for value in values if (place := value.place)]

    def _generate(self, roots: list[Value]) -> None:
        """Each root is a loop, with its own range of the launch's blocks."""
        pointers: dict[BufferOffset, str] = {}
        loops = [Loop(_rows(root), pointers) for root in roots]
        results = [r.read(loop, loop.own(r.size)) for r, loop in zip(roots, loops, strict=True)]
        kept = dict(zip(roots, zip(loops, results, strict=True), strict=True))
        inside = {key[0] for loop in loops for key in loop.known if isinstance(key[0], Value)}

        @cache
        def is_wanted(value: Value) -> bool:
            later = (
                r is None or r not in inside or (r not in kept and is_wanted(r))
                for r in value.readers
            )
            return any(later)

        for loop in loops:
            for key, code in reversed(loop.known.items()):
                value = key[0]
                if not isinstance(value, Value) or value.is_view or value in kept:
                    continue
                covered = value.size % loop.rows == 0 and key[1] == loop.own(value.size).key
                if covered and code.phase and is_wanted(value):
                    kept[value] = loop, code
        for value, (loop, code) in kept.items():
            loop.store(_allot(value), value.dtype, value.size, code)
        threads = min(_MAX_THREADS, -(-max(loop.widest for loop in loops) // 32) * 32)
        kernel = _kernel(tuple(loop.source() for loop in loops), len(pointers), threads)
        rows = [loop.rows for loop in loops]
        self.launches.append(Launch(kernel, list(pointers), rows, (sum(rows), 1, 1)))


def _is_aligned(value: Value) -> bool:
    return (place := value.place) is not None and place.offset % _ALIGNMENT == 0


def _is_ready(value: Value) -> bool:
    """Whether every kernel that it depends on has been launched."""
    return all(each.place or each.compute for each in _ancestors(value))


def _ancestors(root: Value) -> list[Value]:
    """A value and those that it is computed from, the nearest first, as far as stored ones."""
    found, seen = [root], {root}
    for value in found:
        if not value.place:
            found += dict.fromkeys(each for each in value.inputs if each not in seen)
            seen.update(value.inputs)
    return found


def _rows(root: Value) -> int:
    """Those of the nearest reduction, so that it can be fused. Without one, any that divide."""
    if not root.size:
        raise Unsupported("it computes an empty array")
    for rows in (value.rows for value in _ancestors(root) if value.rows and not value.place):
        if root.size % rows == 0 and root.size <= rows * MAX_LANES:
            return rows
    return root.size // next(n for n in range(_PLAIN_WIDTH, 0, -1) if root.size % n == 0)


@cache
def _kernel(loops: tuple[str, ...], pointers: int, threads: int) -> Kernel:
    body = f"constexpr int THREADS = {threads}; unsigned row = blockIdx.x;"
    if threads <= _PLAIN_WIDTH:  # with a wide norm's kernel too, a step was slower
        body += " start_next_kernel();"
    for n, source in enumerate(loops):
        body += f"\nif (row < rows{n}) {{\n{source}\nreturn;\n}}\nrow -= rows{n};"
    names = [f"p{n}" for n in range(pointers)], [f"rows{n}" for n in range(len(loops))]
    return Kernel("graph/fused", *names, threads, body, early=True)
