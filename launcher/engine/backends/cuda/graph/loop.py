"""The source of one fused loop, in which each block computes one row of a result.

It is straight-line code. A value that differs along the row is an array of registers, so what a
reduction has read is still there after it. `fused.cuh` has the macros.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda.graph.indices import Code, Index, combine
from launcher.engine.backends.cuda.graph.tracing import Unsupported
from launcher.engine.backends.cuda.kernel import is_bf16

MAX_LANES = 16384  # 16 registers for each value, in the largest block
_HALVES = (mx.bfloat16, mx.float16)
_REGISTERS = {
    **dict.fromkeys((*_HALVES, mx.float32), "float"),
    **{mx.bool_: "bool", mx.int8: "signed char", mx.uint8: "unsigned char"},
    **{mx.int16: "short", mx.uint16: "unsigned short", mx.int32: "int", mx.uint32: "unsigned"},
    **{mx.int64: "long long", mx.uint64: "unsigned long long"},
}


@dataclass(eq=False)
class Buffer:
    """Memory of the step's arena, or else a constant such as a weight."""

    nbytes: int
    constant: mx.array | None = None


class BufferOffset(NamedTuple):
    buffer: Buffer
    offset: int = 0  # in bytes


def register_type(dtype: mx.Dtype) -> str:
    if dtype not in _REGISTERS:
        raise Unsupported(f"it computes in {dtype}")
    return _REGISTERS[dtype]


def literal(number: float, dtype: mx.Dtype = mx.float32) -> Code:
    if register_type(dtype) == "float":
        return Code(f"__uint_as_float({struct.unpack('I', struct.pack('f', number))[0]:#x}u)")
    return Code(f"(({register_type(dtype)}){int(number) % 2**64:#x}ull)")


class Loop:
    def __init__(self, rows: int, pointers: dict[BufferOffset, str]) -> None:
        """The loops of one launch share its `pointers`, which become its parameters."""
        self.rows, self.row, self.widest = rows, Index.below(rows, Code("row")), 1
        self.known: dict[tuple[object, ...], Code] = {}
        self._pointers = pointers
        self._statements: list[tuple[int, str]] = [(1, "wait_for_inputs();")]
        self._stores: list[str] = []

    def source(self) -> str:
        """All that a phase allows comes as early as it can, so that loads are in flight at once."""
        ordered = sorted(self._statements, key=lambda statement: statement[0])
        return "\n".join([*(text for _, text in ordered), *self._stores])

    def lane(self, width: int) -> Index:
        """Every position in a row of this width, spread over the block's threads."""
        return Index.below(width, Code(f"LANE({width})", width))

    def own(self, size: int) -> Index:
        """This block's elements of an array."""
        return self.row * (size // self.rows) + self.lane(size // self.rows)

    def let(self, dtype: mx.Dtype, template: str, *parts: Code) -> Code:
        """Compute a value once, rounded to `dtype` as an array of MLX's would be."""
        if dtype in _HALVES:
            template = f"rounded<{is_bf16(dtype)}>({template})"
        return self._assign(register_type(dtype), combine(template, *parts))

    def index(self, size: int, template: str, *parts: Code) -> Index:
        """An index that the caller knows to be below `size`."""
        return Index.below(size, self.let(mx.uint32, template, *parts))

    def load(self, place: BufferOffset, dtype: mx.Dtype, index: Index) -> Code:
        pointer = Code(self._pointer(place, dtype), phase=int(place.buffer.constant is None))
        template = f"to_float<{is_bf16(dtype)}>({{}}[{{}}])" if dtype in _HALVES else "{}[{}]"
        return self._assign(register_type(dtype), combine(template, pointer, index.code))

    def store(self, place: BufferOffset, dtype: mx.Dtype, size: int, value: Code) -> None:
        width, at = size // self.rows, self.own(size).code.text
        bits = f"to_pair<{is_bf16(dtype)}>({value.text}, 0)" if dtype in _HALVES else value.text
        self._stores.append(f"{self._inside(width)} {self._pointer(place, dtype)}[{at}] = {bits};")

    def reduce(self, value: Code, width: int, template: str, start: Code) -> Code:
        """Fold a row of floats, for every thread. `template` joins two of them."""
        name, phase = f"v{len(self._statements)}", max(value.phase, 1) + 1
        text = f"""float {name} = {start.text};
            {self._inside(width)} {name} = {template.format(name, value.text)};
            __shared__ float {name}_warps[32];
            {name} = across_block<THREADS>({name}, {start.text}, {name}_warps,
                [](float a, float b) {{ return {template.format("a", "b")}; }});"""
        self._statements.append((phase, text))
        return Code(name, phase=phase)

    def sort(self, keys: Code, dtype: mx.Dtype, width: int) -> Code:
        """A shared array with the positions of a row's keys, from the least key on."""
        name, phase = f"v{len(self._statements)}", max(keys.phase, 1) + 1
        each, lane = self._inside(width), f"LANE({width})"
        text = f"""__shared__ {register_type(dtype)} {name}_keys[{width}];
            __shared__ unsigned {name}[{width}];
            {each} {name}_keys[{lane}] = orderable({keys.text});
            __syncthreads();
            {each} {name}[rank<{width}>({name}_keys, {lane})] = {lane};
            __syncthreads();"""
        self._statements.append((phase, text))
        return Code(name, phase=phase)

    def _assign(self, ctype: str, value: Code) -> Code:
        if (found := self.known.get((ctype, value.text))) is None:
            name, lanes = f"v{len(self._statements)}", value.lanes
            text = f"{ctype} {name}[SLOTS({lanes})]; EACH({lanes})" if lanes else f"const {ctype}"
            found = self.known[ctype, value.text] = Code(name + "[e]" * (lanes > 0), *value[1:])
            self._statements.append((value.phase, f"{text} {found.text} = {value.text};"))
        return found

    def _inside(self, width: int) -> str:
        if width > MAX_LANES:
            raise Unsupported(f"it reduces {width} numbers at once")
        self.widest = max(self.widest, width)
        return f"EACH({width}) if (INSIDE({width}))"

    def _pointer(self, place: BufferOffset, dtype: mx.Dtype) -> str:
        name = self._pointers.setdefault(place, f"p{len(self._pointers)}")
        return f"(({'half_bits' if dtype in _HALVES else register_type(dtype)}*){name})"
