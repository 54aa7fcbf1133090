"""Lowering rules for RMSNorm, RoPE and quantized weights. They round as MLX's CUDA kernels do."""

from math import log2, prod

import mlx.core as mx

from launcher.engine.backends.cuda.graph.indices import Code, Index
from launcher.engine.backends.cuda.graph.loop import Loop, literal
from launcher.engine.backends.cuda.graph.movement import strided
from launcher.engine.backends.cuda.graph.reductions import SUM, folded, matmul
from launcher.engine.backends.cuda.graph.tracing import Operation, Unsupported
from launcher.engine.backends.cuda.graph.values import Operand, Rule, Value, computed

# Templates that dequantize an element from its code, its group's scale and any bias of its group.
# The keys are in the order of MLX's QuantizationMode.
_DEQUANTIZE_TEMPLATES = {
    "affine": "{} * {} + {}",
    "mxfp4": "from_e2m1({}) * from_e8m0({})",
    "mxfp8": "from_e4m3({}) * from_e8m0({})",
    "nvfp4": "from_e2m1({}) * from_e4m3({})",
}


def _rms_norm(operation: Operation, x: Operand, *weights: Operand) -> Value:
    """Lower `mx.fast.rms_norm`. `weights` holds the weight, or is empty if there is none."""
    width = x.shape[-1]
    eps = literal(operation.arguments[0])

    def square(loop: Loop, index: Index) -> Code:
        return loop.let(mx.float32, "{0} * {0}", x.read(loop, index))

    sum_of_squares = folded([x.value], x.value.size // width, width, SUM, square)

    def compute(loop: Loop, index: Index) -> Code:
        row, column = divmod(index, width)
        scale = loop.let(
            mx.float32, f"rsqrtf({{}} / {width} + {{}})", sum_of_squares.read(loop, row), eps
        )
        result = loop.let(operation.dtype, "{} * {}", x.read(loop, index), scale)
        for weight in weights:
            result = loop.let(operation.dtype, "{} * {}", result, weight.read(loop, column))
        return result

    return computed(operation, (x, sum_of_squares, *weights), compute)


def _rope(operation: Operation, x: Operand, offsets: Operand, *periods: Operand) -> Value:
    """Lower `mx.fast.rope`. `periods` holds its `freqs` argument, if that was given."""
    dims, interleaved, base, scale = operation.arguments
    length, width = x.shape[-2:]
    half = dims // 2
    # Templates of the element at {0}: the number of its rotated pair, its partner's position, and
    # whether it is the first of the pair.
    if interleaved:
        pair = "{0} / 2"
        partner = "{0} ^ 1"
        is_first = "{0} % 2 == 0"
    else:
        pair = f"{{0}} % {half}"
        partner = f"({{0}} + {half}) % {dims}"
        is_first = f"{{0}} < {half}"

    def compute(loop: Loop, index: Index) -> Code:
        row, column = divmod(index, width)
        rotary_column = column if dims == width else loop.index(dims, f"{{}} % {dims}", column.code)
        pair_index = loop.index(half, pair, rotary_column.code)
        if periods:
            frequency = loop.let(mx.float32, "1.0f / {}", periods[0].read(loop, pair_index))
        else:
            template = f"exp2f(-({{}} / {half}.0f) * {{}})"
            frequency = loop.let(mx.float32, template, pair_index.code, literal(log2(base)))
        start = offsets.read(loop, divmod(index, x.value.size // offsets.value.size)[0])
        parts = literal(scale), start, divmod(row, length)[1].code, frequency
        angle = loop.let(mx.float32, "{} * float(int({}) + int({})) * {}", *parts)
        element = x.read(loop, index)
        partner_element = x.read(loop, row * width + loop.index(dims, partner, rotary_column.code))
        template = f"{{4}} < {dims} ? rotate({{1}}, {is_first} ? -{{2}} : {{2}}, {{3}}) : {{1}}"
        return loop.let(
            operation.dtype,
            template,
            rotary_column.code,
            element,
            partner_element,
            angle,
            column.code,
        )

    return computed(operation, (x, offsets, *periods), compute)


def _dequantize(operation: Operation, packed: Operand, *scales_and_biases: Operand) -> Value:
    """Lower `mx.dequantize`. A row is a stream of bits, so an element may span two words."""
    mode, bits = operation.arguments
    width = operation.shape[-1]
    words_per_row = packed.shape[-1]
    group_size = prod(operation.shape) // scales_and_biases[0].value.size

    def compute(loop: Loop, index: Index) -> Code:
        row, column = divmod(index, width)

        def word_holding(bit: int) -> Code:
            word = loop.index(words_per_row, f"({{}} + {bit}) / 32", (column * bits).code)
            return packed.read(loop, row * words_per_row + word)

        low = word_holding(0)
        high = word_holding(bits - 1 if 32 % bits else 0)
        code = loop.let(mx.uint32, f"bit_field<{bits}>({{}}, {{}}, {{}})", low, high, column.code)
        group_values = [
            array.read(loop, divmod(index, group_size)[0]) for array in scales_and_biases
        ]
        return loop.let(operation.dtype, _DEQUANTIZE_TEMPLATES[mode], code, *group_values)

    return computed(operation, (packed, *scales_and_biases), compute)


def _quantized_matmul(
    operation: Operation, x: Operand, packed: Operand, *scales_and_biases: Operand
) -> Value:
    """Lower a small quantized layer that the matmul kernel declines, such as a float32 router."""
    _, bits, mode, transposed = operation.arguments
    if not transposed or len(packed.shape) != 2:
        raise Unsupported("it multiplies by quantized weights that are not a linear layer's")
    num_inputs = x.shape[-1]
    num_outputs = operation.shape[-1]
    dequantize_op = operation.with_output(
        (num_outputs, num_inputs), list(_DEQUANTIZE_TEMPLATES)[mode], bits
    )
    matrix = strided(
        _dequantize(dequantize_op, packed, *scales_and_biases),
        (num_inputs, num_outputs),
        (1, num_inputs),
    )
    num_rows = x.value.size // num_inputs
    operands = Operand(x.value, (num_rows, num_inputs)), Operand(matrix, (num_inputs, num_outputs))
    return matmul(operation.with_output((num_rows, num_outputs)), *operands)


RULES: dict[str, Rule] = {
    "RMSNorm": _rms_norm,
    "RoPE": _rope,
    "Dequantize": _dequantize,
    "QuantizedMatmul": _quantized_matmul,
}
