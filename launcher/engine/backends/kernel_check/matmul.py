"""Check the modules that a backend has patched against mlx-lm's code on dequantized weights.

MLX's own quantized matmuls cannot be the reference: on CUDA they compile for minutes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from launcher.engine.backends.kernel_check.error_report import (
    CheckedOp,
    ErrorReport,
    Floats,
    attribute_failure,
    to_host,
)
from launcher.engine.model.mlx_lm_compat import (
    MultiLinear,
    QuantizedMultiLinear,
    QuantizedSwitchLinear,
    SwitchGLU,
    SwitchLinear,
)
from launcher.engine.model.patching import patched, reclassed
from launcher.engine.model.weights import dequantized
from launcher.engine.protocol.scheduler_output import ScheduledSeq

Classes = Mapping[int, type]  # each module's class before any backend patched it, by its id

ALL = CheckedOp("fast.linear_kernels", "a matrix product")

_SLICE_WEIGHTS = 2**22  # the most weights that are dequantized at once
_SWITCHES = (SwitchLinear, QuantizedSwitchLinear)
_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
_PER_HEAD = (MultiLinear, QuantizedMultiLinear)
_MATRICES = (nn.Linear, nn.QuantizedLinear, *_EMBEDDINGS, *_SWITCHES, *_PER_HEAD)


class CheckedCall(NamedTuple):
    """A call that was compared, of a module that treats each row by itself. Rows are on axis 0."""

    op: CheckedOp
    module: nn.Module
    inputs: list[mx.array]
    expected: Floats
    is_head: bool  # it is outside the model's blocks

    @property
    def num_experts(self) -> int:
        switches = (part for part in self.module.modules() if isinstance(part, _SWITCHES))
        return max((len(switch.weight) for switch in switches), default=0)

    def run(self, *inputs: mx.array) -> Any:
        return getattr(self.module, _method(self.module))(*inputs)


@contextmanager
def compare(
    model: nn.Module, original_classes: Classes, report: ErrorReport, batch: list[ScheduledSeq]
) -> Iterator[dict[str, CheckedCall]]:
    """Compare one patched module of each name and shape, during the pass that runs `batch`.

    A prefill leaves out the output head, because there is no memory for its logits. The result
    collects the calls that can be repeated with other numbers of rows, by their modules' paths.
    """
    calls: dict[str, CheckedCall] = {}
    decodes = batch[0].wants_logits
    inside_blocks = {id(module) for block in model.layers for module in block.modules()}
    blocks = {id(block) for block in model.layers}
    samples: dict[object, tuple[str, nn.Module]] = {}
    for path, module in sorted(model.named_modules(), key=lambda pair: pair[0]):
        is_patched = type(module) is not original_classes.get(id(module), type(module))
        if is_patched and id(module) not in blocks and (decodes or id(module) in inside_blocks):
            parameters = tuple(
                (name, array.shape, str(array.dtype)) for name, array in tree_flatten(module)
            )
            samples.setdefault((path.rpartition(".")[2], parameters), (path, module))

    def call_and_compare(
        op: CheckedOp, call: Any, module: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        with attribute_failure(op):
            output = call(module, *args, **kwargs)
            mx.eval(output)
        with _as_reference(module, original_classes):
            expected = getattr(module, _method(module))(*args, **kwargs)
        expected = comparable(module, expected)
        report.add(op, comparable(module, output), expected)
        if kwargs.keys() <= {"sorted_indices"} and (inputs := _by_row(module, args)):
            expected = expected.reshape(*inputs[0].shape[:2], *expected.shape[2:])
            is_head = id(module) not in inside_blocks
            calls.setdefault(op.name, CheckedCall(op, module, inputs, expected, is_head))
        return output

    with ExitStack() as hooks:
        for path, module in filter(lambda pair: _has_reference(pair[1]), samples.values()):
            has_experts = any(isinstance(submodule, _SWITCHES) for submodule in module.modules())
            routes = has_experts and not isinstance(module, (SwitchGLU, *_SWITCHES))
            routes |= _is_router(module)
            around = partial(call_and_compare, CheckedOp(ALL.key, path, decodes, routes))
            hooks.enter_context(patched([module], around, _method(module)))
        yield calls


def _by_row(module: nn.Module, args: tuple[Any, ...]) -> list[mx.array]:
    """Return a call's arguments with their rows on axis 0, or none if they have another form."""
    if not args or not all(isinstance(argument, mx.array) for argument in args):
        return []
    if isinstance(module, _SWITCHES):  # a row is a token, or once they are sorted, a choice
        return list(args) if len(args) == 2 and len(args[0]) == len(args[1]) > 1 else []
    shape, *other_shapes = {argument.shape[:-1] for argument in args}
    if isinstance(module, _PER_HEAD):
        return list(args) if shape[1:] == (len(module.weight), 1) else []
    if len(shape) == 2 and 1 in shape and not other_shapes:  # packed tokens, or one sequence
        return [argument.reshape(max(shape), 1, -1) for argument in args]
    return []


def _is_router(module: nn.Module) -> bool:
    """Return whether the module is a router that returns each token's experts and their scores."""
    return "e_score_correction_bias" in module and "weight" in module


def comparable(module: nn.Module, output: Any, rows: slice = slice(None)) -> Floats:
    """Read these rows of a module's output. A router's becomes a score for every expert."""
    if not _is_router(module):
        return to_host(output[rows])
    choices, scores = (to_host(array[rows]) for array in output)
    is_chosen = choices[..., None] == np.arange(len(module.weight))
    return np.asarray((is_chosen * scores[..., None]).sum(-2))


def _method(module: nn.Module) -> str:
    """Return the name of the method that does the module's matmul."""
    return "as_linear" if isinstance(module, _EMBEDDINGS) else "__call__"


def _has_reference(module: nn.Module) -> bool:
    """Return whether every weight in the module is a matrix that `reference_matmul` supports."""
    holders = [submodule for submodule in module.modules() if "weight" in submodule]
    return _is_router(module) or all(
        isinstance(holder, _MATRICES) and holder.get("global_scale") is None for holder in holders
    )


@contextmanager
def _as_reference(module: nn.Module, original_classes: Classes) -> Iterator[None]:
    """Make a module run mlx-lm's code for now, with `reference_matmul` for each matmul."""
    with ExitStack() as undo:
        for submodule in module.modules():
            undo.enter_context(
                reclassed(submodule, original_classes.get(id(submodule), type(submodule)))
            )
            if isinstance(submodule, _MATRICES):
                undo.enter_context(patched([submodule], _reference, _method(submodule)))
        yield


def _reference(_: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> mx.array:
    if isinstance(layer, _SWITCHES):
        return _expert_reference(layer, *args, **kwargs)
    if isinstance(layer, _PER_HEAD):
        return reference_matmul(layer, args[0], slice(None), *args[1:], **kwargs)
    return _dense_reference(layer, *args)


def _dense_reference(layer: nn.Module, x: mx.array) -> mx.array:
    """Multiply by a matrix in slices, to bound the memory for dequantized weights."""
    step = max(_SLICE_WEIGHTS // x.shape[-1], 1)
    starts = range(0, len(layer.weight), step)
    return mx.concatenate(
        [reference_matmul(layer, x, slice(start, start + step)) for start in starts], axis=-1
    )


def _expert_reference(layer: nn.Module, x: mx.array, indices: mx.array, **__: Any) -> mx.array:
    """Multiply by each chosen expert in turn, and keep its result where it was chosen."""
    y = mx.zeros((), x.dtype)
    for expert in {int(index) for index in to_host(indices).ravel()}:
        y = mx.where((indices == expert)[..., None, None], reference_matmul(layer, x, expert), y)
        mx.eval(y)
    return y


def reference_matmul(layer: nn.Module, x: mx.array, part: Any, transpose: bool = True) -> mx.array:
    """Multiply `x` by `layer.weight[part]`, dequantized, and add the bias."""
    weight, scales, biases, bias = (
        None if layer.get(name) is None else layer[name][part]
        for name in ("weight", "scales", "biases", "bias")
    )
    if scales is not None:
        weight = dequantized(layer, weight, scales, biases, x.dtype)
    y = x @ (mx.swapaxes(weight, -1, -2) if transpose else weight)
    mx.eval(y)
    return y if bias is None else y + bias
