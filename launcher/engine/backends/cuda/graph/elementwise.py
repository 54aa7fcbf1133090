"""Lowering rules for elementwise operations."""

import mlx.core as mx

from launcher.engine.backends.cuda.graph.indices import Code, Index
from launcher.engine.backends.cuda.graph.loop import Loop, literal, register_type
from launcher.engine.backends.cuda.graph.tracing import Operation
from launcher.engine.backends.cuda.graph.values import Operand, Rule, Value, computed

_FUNCTIONS = ("Exp", "Expm1", "Log1p", "Sin", "Cos", "Tanh", "Erf", "Floor", "Ceil")
_OPERATORS = {
    **{"Add": "+", "Subtract": "-", "Multiply": "*", "Divide": "/"},
    **{"Equal": "==", "NotEqual": "!=", "LogicalAnd": "&&", "LogicalOr": "||"},
    **{"Less": "<", "LessEqual": "<=", "Greater": ">", "GreaterEqual": ">="},
}
# The C++ template of each primitive. A tuple has one for each value of the primitive's first
# argument, in the order of MLX's enum.
_TEMPLATES: dict[str, str | tuple[str, ...]] = {
    **{name: f"{name.lower()}f({{}})" for name in _FUNCTIONS},
    **{name: f"{{}} {sign} {{}}" for name, sign in _OPERATORS.items()},
    "AsType": "{}",
    "Negative": "-{}",
    "LogicalNot": "!{}",
    "Square": "{0} * {0}",
    "Abs": "{0} < 0 ? -{0} : {0}",
    "Sign": "({0} > 0) - ({0} < 0)",
    "Round": "rintf({})",
    "Sigmoid": "1 / (1 + expf(-{}))",
    "Maximum": "larger({}, {})",
    "Minimum": "smaller({}, {})",
    "Power": "power({}, {})",
    "Remainder": "modulo({}, {})",
    "FloorDivide": "floor_divide({}, {})",
    "LogAddExp": "log_add_exp({}, {})",
    "Select": "{} ? {} : {}",
    "Sqrt": ("sqrtf({})", "rsqrtf({})"),
    "Log": ("log2f({})", "log10f({})", "logf({})"),
    "BitwiseBinary": ("{} & {}", "{} | {}", "{} ^ {}", "{} << {}", "{} >> {}"),
}


def _elementwise(operation: Operation, *inputs: Operand) -> Value:
    if operation.name == "AsType" and inputs[0].dtype == operation.dtype:
        return inputs[0].value
    templates = _TEMPLATES[operation.name]
    template = templates if isinstance(templates, str) else templates[operation.arguments[0]]

    def compute(loop: Loop, index: Index) -> Code:
        return loop.let(operation.dtype, template, *[x.read(loop, index) for x in inputs])

    return computed(operation, inputs, compute)


def _arange(operation: Operation) -> Value:
    start, _, step = operation.arguments
    compute_dtype = mx.float32 if register_type(operation.dtype) == "float" else mx.int64

    def compute(loop: Loop, index: Index) -> Code:
        parts = literal(start, compute_dtype), literal(step, compute_dtype), index.code
        return loop.let(operation.dtype, "{} + {} * {}", *parts)

    return computed(operation, (), compute)


RULES: dict[str, Rule] = {**dict.fromkeys(_TEMPLATES, _elementwise), "Arange": _arange}
