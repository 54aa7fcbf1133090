"""Check the modules that a backend has patched against mlx-lm's code on dequantized weights.

MLX's own quantized matmuls cannot be the reference: on CUDA they compile for minutes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher.engine.backends.kernel_check.error_report import (
    CheckedOp,
    ErrorReport,
    attribute_failure,
    to_host,
)
from launcher.engine.model.mlx_lm_compat import QuantizedSwitchLinear, SwitchGLU, SwitchLinear
from launcher.engine.model.patching import patched, reclassed
from launcher.engine.protocol.scheduler_output import ScheduledSeq

Classes = Mapping[int, type]  # each module's class before any backend patched it, by its id

ALL = CheckedOp("fast.linear_kernels", "a matrix product")

_SLICE_WEIGHTS = 2**22  # the most weights that are dequantized at once
_SWITCHES = (SwitchLinear, QuantizedSwitchLinear)
_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
_MATRICES = (nn.Linear, nn.QuantizedLinear, *_EMBEDDINGS, *_SWITCHES)


@contextmanager
def compare(
    model: nn.Module, original_classes: Classes, report: ErrorReport, batch: list[ScheduledSeq]
) -> Iterator[None]:
    """Compare one patched module of each name and shape, during the pass that runs `batch`.

    A prefill leaves out the output head, because there is no memory for its logits.
    """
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
        report.add(op, to_host(output), to_host(expected))
        return output

    with ExitStack() as hooks:
        for path, module in filter(lambda pair: _has_reference(pair[1]), samples.values()):
            has_experts = any(isinstance(submodule, _SWITCHES) for submodule in module.modules())
            routes = has_experts and not isinstance(module, (SwitchGLU, *_SWITCHES))
            around = partial(call_and_compare, CheckedOp(ALL.key, path, decodes, routes))
            hooks.enter_context(patched([module], around, _method(module)))
        yield


def _method(module: nn.Module) -> str:
    """Return the name of the method that does the module's matmul."""
    return "as_linear" if isinstance(module, _EMBEDDINGS) else "__call__"


def _has_reference(module: nn.Module) -> bool:
    """Return whether every weight in the module is a matrix that `reference_matmul` supports."""
    holders = [submodule for submodule in module.modules() if "weight" in submodule]
    return all(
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
                reference = (
                    _expert_reference if isinstance(submodule, _SWITCHES) else _dense_reference
                )
                undo.enter_context(patched([submodule], reference, _method(submodule)))
        yield


def _dense_reference(_: Callable[..., Any], layer: nn.Module, x: mx.array) -> mx.array:
    """Multiply by a matrix in slices, to bound the memory for dequantized weights."""
    step = max(_SLICE_WEIGHTS // x.shape[-1], 1)
    starts = range(0, len(layer.weight), step)
    return mx.concatenate(
        [reference_matmul(layer, x, slice(start, start + step)) for start in starts], axis=-1
    )


def _expert_reference(
    _: Callable[..., Any], layer: nn.Module, x: mx.array, indices: mx.array, **__: Any
) -> mx.array:
    """Multiply by each chosen expert in turn, and keep its result where it was chosen."""
    y = mx.zeros((), x.dtype)
    for expert in {int(index) for index in to_host(indices).ravel()}:
        y = mx.where((indices == expert)[..., None, None], reference_matmul(layer, x, expert), y)
        mx.eval(y)
    return y


def reference_matmul(layer: nn.Module, x: mx.array, part: Any) -> mx.array:
    """Multiply `x` by `layer.weight[part]`, dequantized, and add the bias."""
    weight, scales, biases, bias = (
        None if layer.get(name) is None else layer[name][part]
        for name in ("weight", "scales", "biases", "bias")
    )
    if scales is not None:
        form = layer.group_size, layer.bits, layer.mode
        weight = mx.dequantize(weight, scales, biases, *form, dtype=x.dtype)
    y = x @ mx.transpose(weight)
    mx.eval(y)
    return y if bias is None else y + bias
