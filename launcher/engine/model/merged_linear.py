"""Layers that are given the same input, such as q, k and v, and so can be computed as one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.mlx_lm_compat import make_prompt_cache
from launcher.engine.model.patching import patched

Product = TypeVar("Product", bound=Callable[..., Sequence[mx.array]])


class ModuleCall(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def calls_to(model: nn.Module, modules: Iterable[nn.Module]) -> list[ModuleCall]:
    """In a lazy pass over one token."""
    calls = []

    def record(call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        calls.append(ModuleCall(module, args, kwargs))
        return call(module, *args, **kwargs)

    with patched(modules, record):
        model(mx.zeros((1, 1), mx.int32), cache=make_prompt_cache(model))
    return calls


def find_siblings(
    model: nn.Module, form_of: Callable[[nn.Module], Hashable]
) -> list[list[nn.Module]]:
    """Siblings have the same form. A module whose form is None has none."""
    layers = [module for module in model.modules() if form_of(module) is not None]
    groups: dict[object, dict[int, nn.Module]] = defaultdict(dict)
    for layer, args, _ in calls_to(model, layers):
        groups[tuple(map(id, args)), form_of(layer)][id(layer)] = layer
    return [list(group.values()) for group in groups.values()]


class MergedLinear(Generic[Product]):
    """The first one that is called computes all their outputs."""

    def __init__(self, layers: list[nn.Module], product: Product) -> None:
        self._ids, self.product = [id(layer) for layer in layers], product
        self._inputs: tuple[mx.array, ...] = ()
        self._outputs: dict[int, mx.array] = {}

    @property
    def num_layers(self) -> int:
        return len(self._ids)

    def output(self, layer: nn.Module, *inputs: mx.array, **options: Any) -> mx.array:
        if [*map(id, inputs)] != [*map(id, self._inputs)] or id(layer) not in self._outputs:
            self._outputs = dict(zip(self._ids, self.product(*inputs, **options), strict=True))
        output = self._outputs.pop(id(layer))
        self._inputs = inputs if self._outputs else ()
        return output
