"""Evaluate a forward pass one layer at a time, instead of as one lazy graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from launcher.engine.model import caches
from launcher.engine.model.backend import LayerCache

_LAYERS_PER_LAUNCH = 4  # each launch costs the host about as much as a few operations


@dataclass
class LayerwiseEval:
    """Evaluates a long pass layer by layer, with at most two layers in flight.

    This bounds the memory for activations, however deep the model is.

    A pass that verifies draft tokens begins on an idle device, since it depends on the step before.
    So it launches its first layers while the host still builds the later ones, and waits for none.
    """

    after_layer: Callable[[], None] = lambda: None
    max_active_bytes: float = math.inf  # above this much memory, wait before the next layer
    layer_caches: dict[int, LayerCache] = field(default_factory=dict)  # by the id of each `cache`
    in_flight: list[mx.array] | None = None  # None unless the pass is evaluated layer by layer
    state_only: bool = False  # the pass only fills caches, and its logits are not used
    reached: set[int] = field(default_factory=set)  # ids of the caches that layers have had so far
    launches_early: bool = False  # the pass verifies draft tokens
    num_built_layers: int = 0  # in such a pass

    def around_layer(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a layer, and start evaluating it as the pass requires."""
        output = call(*args, **kwargs)
        if self.in_flight is not None:
            argument_ids = {id(argument) for argument in caches.flatten([*args, *kwargs.values()])}
            arrays = self._arrays_to_eval(output, argument_ids & self.layer_caches.keys())
            mx.async_eval(arrays)
            mx.eval(self.in_flight)
            self.in_flight = arrays
            if mx.get_active_memory() > self.max_active_bytes:
                mx.synchronize()  # a GPU's finished buffers are freed by a thread that may lag
            self.after_layer()
        elif self.launches_early:
            self.num_built_layers += 1
            if self.num_built_layers % _LAYERS_PER_LAUNCH == 0:
                mx.async_eval(output)
        return output

    def end_pass(self) -> None:
        """Forget the last pass, and leave the next one lazy."""
        self.in_flight = None
        self.layer_caches = {}
        self.reached = set()
        self.launches_early = False
        self.num_built_layers = 0

    def _arrays_to_eval(self, output: Any, cache_ids: set[int]) -> list[mx.array]:
        """Return a layer's output and pending state, or only its KV writes if those suffice.

        A prefill chunk needs nothing that comes after the write to the model's last cache.
        """
        layer_caches = [self.layer_caches[cache_id] for cache_id in cache_ids]
        writers = [cache.written for cache in layer_caches if cache.written]
        self.reached |= cache_ids
        is_last = self.state_only and self.reached == self.layer_caches.keys()
        if is_last and len(writers) == len(layer_caches):
            return [array for written in writers for array in written()]
        arrays = [value for _, value in tree_flatten([output]) if isinstance(value, mx.array)]
        return arrays + [array for cache in layer_caches for array in cache.pending_state()]
