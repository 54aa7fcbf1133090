"""Lower a trace to a list of kernel launches.

The hand-written kernels are launched as they are. The operations between two of them are fused into
one generated kernel where possible. That kernel also stores any intermediate value that a later
launch needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from math import prod
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda.graph import elementwise, layers, movement, reductions
from launcher.engine.backends.cuda.graph.host_call import HostCall
from launcher.engine.backends.cuda.graph.loop import MAX_LANES, Buffer, BufferOffset, Loop, literal
from launcher.engine.backends.cuda.graph.tracing import Operation, Tensor, Trace, Unsupported
from launcher.engine.backends.cuda.graph.values import NeedsBuffer, Operand, Value
from launcher.engine.backends.cuda.kernel import Dimensions, Kernel

_RULES = {**elementwise.RULES, **movement.RULES, **reductions.RULES, **layers.RULES}
_MAX_DEPTH = 48  # the longest chain of operations that is fused
_LOOKAHEAD_KERNELS = 3  # how many later kernels may have their inputs computed early
_MAX_THREADS = 1024
_PLAIN_WIDTH = 256  # the most elements that one block takes in a loop with no reduction
_ALIGNMENT = 16  # the hand-written kernels load this many bytes at once


class Launch(NamedTuple):
    """One kernel launch. `places` are its array arguments: the inputs, then the outputs."""

    kernel: Kernel | HostCall
    places: Sequence[BufferOffset]
    scalars: Sequence[int]
    blocks: Dimensions
    call: int | None = None  # its number among the step's kernel calls; None if generated


@dataclass(frozen=True)
class Program:
    """A lowered step: its launches in order, and where its inputs and its output lie."""

    inputs: list[BufferOffset]
    launches: list[Launch]
    output: BufferOffset
    result: Tensor  # the output's shape and type


def lower(trace: Trace, fuse: bool) -> Program:
    """Turn a trace into launches. Without `fuse`, each operation that computes is one launch."""
    # First describe every array as a lazy value, so that each value knows all its readers.
    values = {tensor.name: _opaque_value(tensor) for tensor in trace.inputs}
    input_places = list(map(_allocate, values.values()))
    values |= {name: _constant(array) for name, array in trace.constants.items()}
    applied = [(operation, *_apply_rule(operation, values)) for operation in trace.operations]
    output = values[trace.outputs[0].name]
    output.readers.append(None)

    # Then generate a launch wherever a value has to be in memory.
    schedule = _Schedule()
    depths = dict[Value, int]()
    later_kernel_inputs = [inputs for operation, inputs, _ in applied if operation.name == "Kernel"]
    for operation, inputs, outputs in applied:
        if operation.name == "Kernel":
            kernel, scalars, blocks, call = operation.arguments
            later_kernel_inputs = later_kernel_inputs[1:]
            if not all(map(_is_aligned, inputs)):
                # A launch is needed anyway. Let it also compute those inputs of the next kernels
                # that are ready, which may save a launch before each of them.
                schedule.store(
                    [*inputs, *filter(_is_ready, chain(*later_kernel_inputs[:_LOOKAHEAD_KERNELS]))]
                )
            places = [*schedule.store(inputs), *map(_allocate, outputs)]
            schedule.launches.append(Launch(kernel, places, scalars, blocks, call))
            continue
        depth = max((depths.get(value, 0) for value in inputs if not value.stored), default=0)
        for value in outputs:
            if value in inputs:
                continue
            depths[value] = depth if value.is_view else depth + 1
            if not value.is_view and (not fuse or depth >= _MAX_DEPTH):
                schedule.store([value])
    (place,) = schedule.store([output])
    return Program(input_places, schedule.launches, place, trace.outputs[0])


def _apply_rule(operation: Operation, values: dict[str, Value]) -> tuple[list[Value], list[Value]]:
    """Apply an operation's rule, add its outputs to `values`, and return (inputs, outputs)."""
    inputs = [Operand(values[name], shape) for name, shape, _ in operation.inputs]
    if operation.name == "Kernel":
        outputs = [_opaque_value(tensor) for tensor in operation.outputs]
        for operand in inputs:
            operand.value.readers.append(None)
    elif rule := _RULES.get(operation.name):
        if any(operand.value.size >> 32 for operand in inputs):
            raise Unsupported(f"its {operation.name} reads more than 2^32 elements")
        result = rule(operation, *inputs)
        outputs = result if isinstance(result, list) else [result]
    else:
        raise Unsupported(f"it uses MLX's {operation.name}")
    values.update(zip((tensor.name for tensor in operation.outputs), outputs, strict=True))
    return [operand.value for operand in inputs], outputs


def _opaque_value(tensor: Tensor) -> Value:
    """Return a value that has no formula: an input of the step, or an output of a kernel."""
    return Value(prod(tensor.shape), tensor.dtype)


def _allocate(value: Value) -> BufferOffset:
    """Give `value` a buffer of its own."""
    value.stored = BufferOffset(Buffer(value.size * value.dtype.size))
    return value.stored


def _constant(array: mx.array) -> Value:
    """Return the value of a constant array. A scalar becomes a literal in the source."""
    if array.ndim:
        return Value(array.size, array.dtype, stored=BufferOffset(Buffer(array.nbytes, array)))
    return Value(1, array.dtype, (), lambda *_: literal(array.item(), array.dtype), is_view=True)


class _Schedule:
    """The launches so far, in order."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []

    def store(self, values: Sequence[Value]) -> list[BufferOffset]:
        """Return where these values lie, after adding launches for any that are not in memory."""
        while missing := [value for value in dict.fromkeys(values) if not _is_aligned(value)]:
            try:
                self._generate(missing)
            except NeedsBuffer as need:
                self.store([need.value])
        return [place for value in values if (place := value.place)]

    def _generate(self, roots: list[Value]) -> None:
        """Add a fused launch that stores `roots`. Each is a loop with its own range of blocks."""
        pointers: dict[BufferOffset, str] = {}
        loops = [Loop(_choose_num_rows(root), pointers) for root in roots]
        results = [
            root.read(loop, loop.block_elements(root.size))
            for root, loop in zip(roots, loops, strict=True)
        ]
        to_store = dict(zip(roots, zip(loops, results, strict=True), strict=True))
        fused_values = {key[0] for loop in loops for key in loop.known if isinstance(key[0], Value)}

        @cache
        def is_wanted(value: Value) -> bool:
            """Return whether anything after this launch reads `value`, directly or not."""
            for reader in value.readers:
                if reader is None or reader not in fused_values:
                    return True
                if reader not in to_store and is_wanted(reader):
                    return True
            return False

        # Also store an intermediate value that is needed later, if a loop computes all of it and
        # it depends on more than weights.
        for loop in loops:
            for key, code in reversed(loop.known.items()):
                value = key[0]
                if not isinstance(value, Value) or value.is_view or value in to_store:
                    continue
                covered = (
                    value.size % loop.rows == 0 and key[1] == loop.block_elements(value.size).key
                )
                if covered and code.phase and is_wanted(value):
                    to_store[value] = loop, code
        for value, (loop, code) in to_store.items():
            loop.store(_allocate(value), value.dtype, value.size, code)
        threads = min(_MAX_THREADS, -(-max(loop.widest for loop in loops) // 32) * 32)
        kernel = _kernel(tuple(loop.source() for loop in loops), len(pointers), threads)
        rows_per_loop = [loop.rows for loop in loops]
        self.launches.append(
            Launch(kernel, list(pointers), rows_per_loop, (sum(rows_per_loop), 1, 1))
        )


def _is_aligned(value: Value) -> bool:
    """Return whether `value` is in memory, at an offset that the kernels can load from."""
    return (place := value.place) is not None and place.offset % _ALIGNMENT == 0


def _is_ready(value: Value) -> bool:
    """Return whether every kernel that `value` depends on has been launched."""
    return all(ancestor.place or ancestor.compute for ancestor in _ancestors(value))


def _ancestors(root: Value) -> list[Value]:
    """Return `root` and the values that it is computed from, nearest first, up to stored ones."""
    ancestors = [root]
    seen = {root}
    for value in ancestors:
        if not value.place:
            ancestors += dict.fromkeys(source for source in value.inputs if source not in seen)
            seen.update(value.inputs)
    return ancestors


def _choose_num_rows(root: Value) -> int:
    """Choose the number of rows, one for each thread block, in the loop that computes `root`.

    Use the rows of the nearest reduction, so that it can be fused. Without a reduction, any number
    that divides the size will do.
    """
    if not root.size:
        raise Unsupported("it computes an empty array")
    for num_rows in (value.rows for value in _ancestors(root) if value.rows and not value.place):
        if root.size % num_rows == 0 and root.size <= num_rows * MAX_LANES:
            return num_rows
    return root.size // next(
        width for width in range(_PLAIN_WIDTH, 0, -1) if root.size % width == 0
    )


@cache
def _kernel(loop_sources: tuple[str, ...], num_pointers: int, threads: int) -> Kernel:
    """Build the kernel that runs these loops side by side."""
    body = f"constexpr int THREADS = {threads}; unsigned row = blockIdx.x;"
    if threads <= _PLAIN_WIDTH:  # in a wide kernel, such as a norm's, this slows the step
        body += " start_next_kernel();"
    for number, source in enumerate(loop_sources):
        body += f"\nif (row < rows{number}) {{\n{source}\nreturn;\n}}\nrow -= rows{number};"
    names = (
        [f"p{number}" for number in range(num_pointers)],
        [f"rows{number}" for number in range(len(loop_sources))],
    )
    return Kernel("graph/fused", *names, threads, body, early=True)
