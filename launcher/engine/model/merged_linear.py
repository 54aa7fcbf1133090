"""Find layers that get the same input, such as q, k and v, and run them as one matmul."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.mlx_lm_compat import make_prompt_cache
from launcher.engine.model.patching import patched

MergedMatmul = TypeVar("MergedMatmul", bound=Callable[..., Sequence[mx.array]])


class ModuleCall(NamedTuple):
    """One recorded call of a module."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def calls_to(model: nn.Module, modules: Iterable[nn.Module]) -> list[ModuleCall]:
    """Run the model lazily on one token, and return its calls to these modules, in order."""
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
    """Group the modules that get the same input and have the same `form_of`.

    Modules whose form is None are left out. A group may have a single member.
    """
    layers = [module for module in model.modules() if form_of(module) is not None]
    groups: dict[object, dict[int, nn.Module]] = defaultdict(dict)
    for layer, args, _ in calls_to(model, layers):
        groups[tuple(map(id, args)), form_of(layer)][id(layer)] = layer
    return [list(group.values()) for group in groups.values()]


class MergedLinear(Generic[MergedMatmul]):
    """Runs several layers as one matmul: the first to be called computes the outputs of all.

    `product` takes the shared input, and returns an output for each layer.
    """

    def __init__(self, layers: list[nn.Module], product: MergedMatmul) -> None:
        self._ids = [id(layer) for layer in layers]
        self.product = product
        self._inputs: tuple[mx.array, ...] = ()
        self._outputs: dict[int, mx.array] = {}

    @property
    def num_layers(self) -> int:
        return len(self._ids)

    def output(self, layer: nn.Module, *inputs: mx.array, **options: Any) -> mx.array:
        """Return one layer's output, running the matmul unless a sibling has just done so."""
        has_new_inputs = [*map(id, inputs)] != [*map(id, self._inputs)]
        if has_new_inputs or id(layer) not in self._outputs:
            self._outputs = dict(zip(self._ids, self.product(*inputs, **options), strict=True))
        output = self._outputs.pop(id(layer))
        self._inputs = inputs if self._outputs else ()  # let go of them after the last layer
        return output
