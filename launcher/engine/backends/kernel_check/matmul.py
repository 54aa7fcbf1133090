"""The modules that a backend has taken over, against their own code on dequantized weights.

Stock MLX's quantized products are no reference: on CUDA they compile for minutes.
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

Classes = Mapping[int, type]  # by a module's id, as they were before any backend saw the model

ALL = CheckedOp("fast.linear_kernels", "a matrix product")

_SLICE_NUMBERS = 2**22  # of a matrix, that are dequantized at once
_SWITCHES = (SwitchLinear, QuantizedSwitchLinear)
_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
_MATRICES = (nn.Linear, nn.QuantizedLinear, *_EMBEDDINGS, *_SWITCHES)


@contextmanager
def compare(
    model: nn.Module, stock: Classes, tally: ErrorReport, work: list[ScheduledSeq]
) -> Iterator[None]:
    """A prompt's pass leaves out the head, whose logits it has no room for."""
    decodes = work[0].wants_logits
    inner = {id(module) for block in model.layers for module in block.modules()}
    passed = {id(block) for block in model.layers}
    kinds: dict[object, tuple[str, nn.Module]] = {}
    for path, module in sorted(model.named_modules(), key=lambda pair: pair[0]):
        taken = type(module) is not stock.get(id(module), type(module))
        if taken and id(module) not in passed and (decodes or id(module) in inner):
            made_of = tuple((k, a.shape, str(a.dtype)) for k, a in tree_flatten(module))
            kinds.setdefault((path.rpartition(".")[2], made_of), (path, module))

    def witness(subject: CheckedOp, call: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with attribute_failure(subject):
            mx.eval(output := call(module, *args, **kwargs))
        with _plain(module, stock):
            expected = getattr(module, _method(module))(*args, **kwargs)
        tally.add(subject, to_host(output), to_host(expected))
        return output

    with ExitStack() as hooks:
        for path, module in filter(lambda pair: _has_reference(pair[1]), kinds.values()):
            experts = any(isinstance(each, _SWITCHES) for each in module.modules())
            routes = experts and not isinstance(module, (SwitchGLU, *_SWITCHES))
            around = partial(witness, CheckedOp(ALL.key, path, decodes, routes))
            hooks.enter_context(patched([module], around, _method(module)))
        yield


def _method(module: nn.Module) -> str:
    return "as_linear" if isinstance(module, _EMBEDDINGS) else "__call__"


def _has_reference(module: nn.Module) -> bool:
    holders = [each for each in module.modules() if "weight" in each]
    return all(isinstance(x, _MATRICES) and x.get("global_scale") is None for x in holders)


@contextmanager
def _plain(module: nn.Module, stock: Classes) -> Iterator[None]:
    with ExitStack() as undo:
        for each in module.modules():
            undo.enter_context(reclassed(each, stock.get(id(each), type(each))))
            if isinstance(each, _MATRICES):
                product = _by_expert if isinstance(each, _SWITCHES) else _dense
                undo.enter_context(patched([each], product, _method(each)))
        yield


def _dense(_: Callable[..., Any], layer: nn.Module, x: mx.array) -> mx.array:
    step = max(_SLICE_NUMBERS // x.shape[-1], 1)
    starts = range(0, len(layer.weight), step)
    return mx.concatenate([reference_matmul(layer, x, slice(n, n + step)) for n in starts], axis=-1)


def _by_expert(
    _: Callable[..., Any], layer: nn.Module, x: mx.array, indices: mx.array, **__: Any
) -> mx.array:
    y = mx.zeros((), x.dtype)
    for expert in {int(index) for index in to_host(indices).ravel()}:
        y = mx.where((indices == expert)[..., None, None], reference_matmul(layer, x, expert), y)
        mx.eval(y)
    return y


def reference_matmul(layer: nn.Module, x: mx.array, part: Any) -> mx.array:
    weight, scales, biases, bias = (
        None if layer.get(name) is None else layer[name][part]
        for name in ("weight", "scales", "biases", "bias")
    )
    if scales is not None:
        form = layer.group_size, layer.bits, layer.mode
        weight = mx.dequantize(weight, scales, biases, *form, dtype=x.dtype)
    mx.eval(y := x @ mx.transpose(weight))
    return y if bias is None else y + bias
