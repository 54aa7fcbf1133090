"""One CUDA graph with its memory, ready to replay.

The graph is not captured from a stream. It is built from a `Program`: the list of kernel launches
that a traced forward pass was compiled to. A program with calls to the host becomes several
graphs, which take turns with those calls.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TypeAlias

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.graph import driver, memory
from launcher.engine.backends.cuda.graph.host_call import HostCall
from launcher.engine.backends.cuda.graph.loop import BufferOffset
from launcher.engine.backends.cuda.graph.lowering import Program
from launcher.engine.backends.cuda.graph.tracing import Shape, Tensor

Argument: TypeAlias = mx.array | np.ndarray | memory.Difference


def as_array(argument: Argument) -> mx.array:
    if isinstance(argument, memory.Difference):
        return argument.as_array()
    return argument if isinstance(argument, mx.array) else mx.array(argument)


class CapturedGraph:
    """A CUDA graph for one shape of a step. Its inputs and intermediate values lie in an arena."""

    def __init__(
        self, program: Program, arena: memory.Pinned | None, keep_all: bool = False
    ) -> None:
        """Build the graph, in `arena` if that is large enough, else in a new arena.

        Graphs can share an arena because all steps run in turn on one stream. With `keep_all`, no
        memory is reused, so that `peek` can read every value.
        """
        offsets, arena_bytes = memory.lay_out(program, keep_all)
        if arena is None or arena.array.nbytes < arena_bytes:
            (arena,) = memory.pin([mx.zeros(arena_bytes, mx.uint8)])
        places = [program.output]
        for launch in program.launches:
            places += launch.places
        constants = {buffer: buffer.constant for buffer, _ in places if buffer not in offsets}
        self.arena = arena
        self._constants = memory.pin(list(constants.values()))
        base_addresses = {buffer: arena.address + offset for buffer, offset in offsets.items()}
        base_addresses.update(
            zip(constants, (pinned.address for pinned in self._constants), strict=True)
        )

        def addresses(places: Sequence[BufferOffset]) -> list[int]:
            return [base_addresses[buffer] + offset for buffer, offset in places]

        # The graph before each call to the host, with that call, and then the last graph.
        self._pieces: list[tuple[driver.Graph | None, Callable[[], None] | None]] = []
        nodes: list[driver.KernelNode] = []
        for kernel, launch_places, scalars, blocks, _ in program.launches:
            if isinstance(kernel, HostCall):
                call = partial(_call_host, kernel, addresses(launch_places), arena.array)
                self._pieces.append((driver.Graph(nodes) if nodes else None, call))
                nodes = []
            else:
                nodes.append(driver.KernelNode(kernel, addresses(launch_places), scalars, blocks))
        self._pieces.append((driver.Graph(nodes) if nodes else None, None))
        *self._input_addresses, self._output_address = addresses([*program.inputs, program.output])
        self._output_tensor = program.result
        self._offsets = offsets if keep_all else {}

    def __call__(self, *arguments: Argument) -> mx.array:
        """Copy the arguments into the arena, launch the graph, and return a copy of its output."""
        writes = []
        for argument, address in zip(arguments, self._input_addresses, strict=True):
            if isinstance(argument, mx.array):
                writes.append(memory.write(argument, address))
            elif isinstance(argument, memory.Difference):
                driver.upload(argument.values, address)
                writes.append(memory.subtract(argument, address))
            else:
                driver.upload(argument, address)
        # Once async_eval returns, all the work that MLX was asked for is in the stream, ahead of
        # the graph's launch.
        mx.async_eval(writes)
        for graph, call in self._pieces:
            if graph:
                graph.launch()
            if call:
                call()
        result = memory.read(self._output_address, self._output_tensor, self.arena.array)
        mx.async_eval(result)  # copy the result out before another step can use the arena
        return result

    def peek(self, place: BufferOffset, shape: Shape, dtype: mx.Dtype) -> mx.array | None:
        """Return what the last replay left at `place`, or None for a constant. Needs `keep_all`."""
        if place.buffer not in self._offsets:
            return None
        start = self._offsets[place.buffer] + place.offset
        return self.arena.array[start : start + prod(shape) * dtype.size].view(dtype).reshape(shape)


def _call_host(call: HostCall, addresses: Sequence[int], arena: mx.array) -> None:
    """Submit a call's operations, between copies out of the arena and back. Nothing is awaited."""
    *input_addresses, output_address = addresses
    inputs = [
        memory.read(address, Tensor("", *spec), arena)
        for address, spec in zip(input_addresses, call.input_specs, strict=True)
    ]
    # An input that only the new state needs must be copied now too, before its place is reused.
    mx.async_eval(inputs, memory.write(call.function(inputs), output_address))
