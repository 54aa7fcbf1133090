"""RMS norms, rotary embeddings and quantized weights, rounded as MLX's CUDA kernels round."""

from math import log2, prod

import mlx.core as mx

from launcher.engine.backends.cuda.graph.indices import Code, Index
from launcher.engine.backends.cuda.graph.loop import Loop, literal
from launcher.engine.backends.cuda.graph.movement import strided
from launcher.engine.backends.cuda.graph.reductions import SUM, folded, matmul
from launcher.engine.backends.cuda.graph.tracing import Operation, Unsupported
from launcher.engine.backends.cuda.graph.values import Operand, Rule, Value, computed

# From an element's bits, its group's scale and, if there is one, its group's bias.
# They are in the order of MLX's QuantizationMode.
_EXPANSIONS = {
    "affine": "{} * {} + {}",
    "mxfp4": "from_e2m1({}) * from_e8m0({})",
    "mxfp8": "from_e4m3({}) * from_e8m0({})",
    "nvfp4": "from_e2m1({}) * from_e4m3({})",
}


def _rms_norm(operation: Operation, x: Operand, *weights: Operand) -> Value:
    width, eps = x.shape[-1], literal(operation.arguments[0])

    def square(loop: Loop, index: Index) -> Code:
        return loop.let(mx.float32, "{0} * {0}", x.read(loop, index))

    squares = folded([x.value], x.value.size // width, width, SUM, square)

    def compute(loop: Loop, index: Index) -> Code:
        row, at = divmod(index, width)
        scale = loop.let(mx.float32, f"rsqrtf({{}} / {width} + {{}})", squares.read(loop, row), eps)
        result = loop.let(operation.dtype, "{} * {}", x.read(loop, index), scale)
        for weight in weights:
            result = loop.let(operation.dtype, "{} * {}", result, weight.read(loop, at))
        return result

    return computed(operation, (x, squares, *weights), compute)


def _rope(operation: Operation, x: Operand, offsets: Operand, *periods: Operand) -> Value:
    dims, interleaved, base, scale = operation.arguments
    (length, width), half = x.shape[-2:], dims // 2
    # For an element at {0}: which pair it is in, where its partner is, and whether it comes first.
    pair, partner, first = (
        ("{0} / 2", "{0} ^ 1", "{0} % 2 == 0")
        if interleaved
        else (f"{{0}} % {half}", f"({{0}} + {half}) % {dims}", f"{{0}} < {half}")
    )

    def compute(loop: Loop, index: Index) -> Code:
        row, at = divmod(index, width)
        turned = at if dims == width else loop.index(dims, f"{{}} % {dims}", at.code)
        number = loop.index(half, pair, turned.code)
        if periods:
            speed = loop.let(mx.float32, "1.0f / {}", periods[0].read(loop, number))
        else:
            template = f"exp2f(-({{}} / {half}.0f) * {{}})"
            speed = loop.let(mx.float32, template, number.code, literal(log2(base)))
        start = offsets.read(loop, divmod(index, x.value.size // offsets.value.size)[0])
        parts = literal(scale), start, divmod(row, length)[1].code, speed
        angle = loop.let(mx.float32, "{} * float(int({}) + int({})) * {}", *parts)
        own = x.read(loop, index)
        other = x.read(loop, row * width + loop.index(dims, partner, turned.code))
        template = f"{{4}} < {dims} ? rotate({{1}}, {first} ? -{{2}} : {{2}}, {{3}}) : {{1}}"
        return loop.let(operation.dtype, template, turned.code, own, other, angle, at.code)

    return computed(operation, (x, offsets, *periods), compute)


def _dequantize(operation: Operation, packed: Operand, *groups: Operand) -> Value:
    """Each row is a stream of bits, so an element may begin in one word and end in the next."""
    mode, bits = operation.arguments
    width, words = operation.shape[-1], packed.shape[-1]
    group_size = prod(operation.shape) // groups[0].value.size

    def compute(loop: Loop, index: Index) -> Code:
        row, at = divmod(index, width)
        low, high = (
            packed.read(
                loop, row * words + loop.index(words, f"({{}} + {bit}) / 32", (at * bits).code)
            )
            for bit in (0, bits - 1 if 32 % bits else 0)
        )
        code = loop.let(mx.uint32, f"bit_field<{bits}>({{}}, {{}}, {{}})", low, high, at.code)
        shared = [each.read(loop, divmod(index, group_size)[0]) for each in groups]
        return loop.let(operation.dtype, _EXPANSIONS[mode], code, *shared)

    return computed(operation, (packed, *groups), compute)


def _quantized_matmul(operation: Operation, x: Operand, packed: Operand, *groups: Operand) -> Value:
    """For a small layer that our kernels decline, such as a router in float32."""
    _, bits, mode, transposed = operation.arguments
    if not transposed or len(packed.shape) != 2:
        raise Unsupported("it multiplies by quantized weights that are not a linear layer's")
    inputs, outputs = x.shape[-1], operation.shape[-1]
    expanding = operation.giving((outputs, inputs), list(_EXPANSIONS)[mode], bits)
    matrix = strided(_dequantize(expanding, packed, *groups), (inputs, outputs), (1, inputs))
    rows = x.value.size // inputs
    operands = Operand(x.value, (rows, inputs)), Operand(matrix, (inputs, outputs))
    return matmul(operation.giving((rows, outputs)), *operands)


RULES: dict[str, Rule] = {
    "RMSNorm": _rms_norm,
    "RoPE": _rope,
    "Dequantize": _dequantize,
    "QuantizedMatmul": _quantized_matmul,
}
