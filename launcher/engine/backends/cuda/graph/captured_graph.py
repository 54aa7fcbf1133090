"""A lowered step with its memory and its graph, ready to launch."""

from collections.abc import Sequence
from math import prod
from typing import TypeAlias

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.graph import driver, memory
from launcher.engine.backends.cuda.graph.loop import BufferOffset
from launcher.engine.backends.cuda.graph.lowering import Program
from launcher.engine.backends.cuda.graph.tracing import Shape

Argument: TypeAlias = mx.array | np.ndarray


def as_array(argument: Argument) -> mx.array:
    return argument if isinstance(argument, mx.array) else mx.array(argument)


class CapturedGraph:
    def __init__(
        self, program: Program, arena: memory.Pinned | None, keep_all: bool = False
    ) -> None:
        """It shares `arena` if that is large enough. All steps run on one stream, in turn."""
        offsets, size = memory.lay_out(program, keep_all)
        if arena is None or arena.array.nbytes < size:
            (arena,) = memory.pin([mx.zeros(size, mx.uint8)])
        places = [program.output, *(p for launch in program.launches for p in launch.places)]
        constants = {buffer: buffer.constant for buffer, _ in places if buffer not in offsets}
        self.arena, self._constants = arena, memory.pin(list(constants.values()))
        starts = {buffer: arena.address + offset for buffer, offset in offsets.items()}
        starts.update(zip(constants, (each.address for each in self._constants), strict=True))

        def addresses(places: Sequence[BufferOffset]) -> list[int]:
            return [starts[buffer] + offset for buffer, offset in places]

        nodes = [
            driver.KernelNode(each.kernel, addresses(each.places), each.scalars, each.blocks)
            for each in program.launches
        ]
        self._graph = driver.Graph(nodes)
        *self._inputs, self._output = addresses([*program.inputs, program.output])
        self._result, self._offsets = program.result, offsets if keep_all else {}

    def __call__(self, *arguments: Argument) -> mx.array:
        given = list(zip(arguments, self._inputs, strict=True))
        # Once this returns, all the work that MLX was asked for is in the stream, before ours.
        mx.async_eval([memory.write(a, at) for a, at in given if isinstance(a, mx.array)])
        for table, address in given:
            if isinstance(table, np.ndarray):
                driver.upload(table, address)
        self._graph.launch()
        result = memory.read(self._output, self._result, self.arena.array)
        mx.async_eval(result)  # before another step can use the arena
        return result

    def peek(self, place: BufferOffset, shape: Shape, dtype: mx.Dtype) -> mx.array | None:
        """With `keep_all`, what the last call left at a place. None if that is a constant's."""
        if place.buffer not in self._offsets:
            return None
        start = self._offsets[place.buffer] + place.offset
        return self.arena.array[start : start + prod(shape) * dtype.size].view(dtype).reshape(shape)
