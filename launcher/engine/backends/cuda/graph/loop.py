"""Generate the CUDA source of one fused loop, in which each thread block computes one row.

The source is straight-line code. A value that varies along the row is an array of registers, so
what a reduction has read is still available after it. `fused.cuh` defines the macros.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda.graph.indices import Code, Index, combine
from launcher.engine.backends.cuda.graph.tracing import Unsupported
from launcher.engine.backends.cuda.kernel import is_bf16

MAX_LANES = 16384  # the widest row: 16 registers per value in each of a block's 1,024 threads
_HALF_DTYPES = (mx.bfloat16, mx.float16)
_REGISTER_TYPES = {
    **dict.fromkeys((*_HALF_DTYPES, mx.float32), "float"),
    **{mx.bool_: "bool", mx.int8: "signed char", mx.uint8: "unsigned char"},
    **{mx.int16: "short", mx.uint16: "unsigned short", mx.int32: "int", mx.uint32: "unsigned"},
    **{mx.int64: "long long", mx.uint64: "unsigned long long"},
}


@dataclass(eq=False)
class Buffer:
    """A piece of the graph's arena, or the memory of a constant such as a weight."""

    nbytes: int
    constant: mx.array | None = None


class BufferOffset(NamedTuple):
    """A place in memory, before the buffers have addresses."""

    buffer: Buffer
    offset: int = 0  # in bytes


def register_type(dtype: mx.Dtype) -> str:
    """Return the C++ type that holds `dtype` in a register. 16-bit floats are held as float."""
    if dtype not in _REGISTER_TYPES:
        raise Unsupported(f"it computes in {dtype}")
    return _REGISTER_TYPES[dtype]


def literal(number: float, dtype: mx.Dtype = mx.float32) -> Code:
    """Return a C++ expression for a constant. A float is written as its bits, to be exact."""
    if register_type(dtype) == "float":
        (bits,) = struct.unpack("I", struct.pack("f", number))
        return Code(f"__uint_as_float({bits:#x}u)")
    return Code(f"(({register_type(dtype)}){int(number) % 2**64:#x}ull)")


class Loop:
    """Collects the statements of one loop, and reuses any expression that it has computed.

    A `template` argument is a format string whose fields are filled with the text of `Code` parts.
    """

    def __init__(self, rows: int, pointers: dict[BufferOffset, str]) -> None:
        """Start an empty loop. A launch's loops share `pointers`, the kernel's parameters."""
        self.rows = rows
        self.row = Index.below(rows, Code("row"))
        self.widest = 1
        self.known: dict[tuple[object, ...], Code] = {}  # what the loop has already computed
        self._pointers = pointers
        self._statements: list[tuple[int, str]] = [(1, "wait_for_inputs();")]  # (phase, source)
        self._stores: list[str] = []

    def source(self) -> str:
        """Return the loop's source, sorted by phase so that loads are in flight together."""
        ordered = sorted(self._statements, key=lambda statement: statement[0])
        return "\n".join([*(text for _, text in ordered), *self._stores])

    def lane(self, width: int) -> Index:
        """Return the index that runs over a row of this width, spread over the block's threads."""
        return Index.below(width, Code(f"LANE({width})", width))

    def block_elements(self, size: int) -> Index:
        """Return the index that runs over this block's row of an array of `size` elements."""
        return self.row * (size // self.rows) + self.lane(size // self.rows)

    def let(self, dtype: mx.Dtype, template: str, *parts: Code) -> Code:
        """Assign an expression to a variable, rounded to `dtype` as an MLX array would be."""
        if dtype in _HALF_DTYPES:
            template = f"rounded<{is_bf16(dtype)}>({template})"
        return self._assign(register_type(dtype), combine(template, *parts))

    def index(self, size: int, template: str, *parts: Code) -> Index:
        """Compute an index that the caller knows to be below `size`."""
        return Index.below(size, self.let(mx.uint32, template, *parts))

    def load(self, place: BufferOffset, dtype: mx.Dtype, index: Index) -> Code:
        """Load the element at `index` of the array at `place`."""
        phase = 1 if place.buffer.constant is None else 0  # weights can load before the wait
        pointer = Code(self._pointer(place, dtype), phase=phase)
        template = f"to_float<{is_bf16(dtype)}>({{}}[{{}}])" if dtype in _HALF_DTYPES else "{}[{}]"
        return self._assign(register_type(dtype), combine(template, pointer, index.code))

    def store(self, place: BufferOffset, dtype: mx.Dtype, size: int, value: Code) -> None:
        """Write `value` to this block's row of the array at `place`, at the end of the loop."""
        width = size // self.rows
        element = self.block_elements(size).code.text
        bits = (
            f"to_pair<{is_bf16(dtype)}>({value.text}, 0)" if dtype in _HALF_DTYPES else value.text
        )
        self._stores.append(
            f"{self._for_each_element(width)} {self._pointer(place, dtype)}[{element}] = {bits};"
        )

    def reduce(self, value: Code, width: int, template: str, start: Code) -> Code:
        """Reduce a row of floats with the binary `template`. Every thread gets the result."""
        name = f"v{len(self._statements)}"
        phase = max(value.phase, 1) + 1
        text = f"""float {name} = {start.text};
            {self._for_each_element(width)} {name} = {template.format(name, value.text)};
            __shared__ float {name}_warps[32];
            {name} = across_block<THREADS>({name}, {start.text}, {name}_warps,
                [](float a, float b) {{ return {template.format("a", "b")}; }});"""
        self._statements.append((phase, text))
        return Code(name, phase=phase)

    def sort(self, keys: Code, dtype: mx.Dtype, width: int) -> Code:
        """Argsort a row of keys in ascending order, and return the shared array of positions."""
        name = f"v{len(self._statements)}"
        phase = max(keys.phase, 1) + 1
        for_each = self._for_each_element(width)
        lane = f"LANE({width})"
        text = f"""__shared__ {register_type(dtype)} {name}_keys[{width}];
            __shared__ unsigned {name}[{width}];
            {for_each} {name}_keys[{lane}] = orderable({keys.text});
            __syncthreads();
            {for_each} {name}[rank<{width}>({name}_keys, {lane})] = {lane};
            __syncthreads();"""
        self._statements.append((phase, text))
        return Code(name, phase=phase)

    def _assign(self, ctype: str, value: Code) -> Code:
        """Return the variable that holds an expression, declaring it on first use."""
        variable = self.known.get((ctype, value.text))
        if variable is None:
            name = f"v{len(self._statements)}"
            lanes = value.lanes
            prefix = f"{ctype} {name}[SLOTS({lanes})]; EACH({lanes})" if lanes else f"const {ctype}"
            variable = Code(f"{name}[e]" if lanes else name, lanes, value.phase)
            self.known[ctype, value.text] = variable
            self._statements.append((value.phase, f"{prefix} {variable.text} = {value.text};"))
        return variable

    def _for_each_element(self, width: int) -> str:
        """Return the prefix that runs a statement for each element of a row of this width."""
        if width > MAX_LANES:
            raise Unsupported(f"it reduces {width} numbers at once")
        self.widest = max(self.widest, width)
        return f"EACH({width}) if (INSIDE({width}))"

    def _pointer(self, place: BufferOffset, dtype: mx.Dtype) -> str:
        """Return a typed pointer to `place`, adding a kernel parameter if the place is new."""
        name = self._pointers.setdefault(place, f"p{len(self._pointers)}")
        return f"(({'half_bits' if dtype in _HALF_DTYPES else register_type(dtype)}*){name})"
