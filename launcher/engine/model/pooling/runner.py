"""Run a pooling model on batches of texts, with its linear layers on the backends' kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from launcher.engine.model.backend import Backend, Optimization
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.patching import patched
from launcher.engine.model.pooling.pooler import PoolingModel, TextBatch

_NO_CACHES = CacheLayout(caches=[], layers=[], batches=True, packs=False)


class PoolingRunner:
    """Owns a pooling model, and turns a `TextBatch` into its outputs."""

    def __init__(self, model: PoolingModel, backends: Sequence[Backend], overlap: bool) -> None:
        """With `overlap`, a layer is submitted while the device runs the one before it."""
        self.model = model
        self.overlap = overlap
        self.after_layer: Callable[[], None] = lambda: None
        self._backends = backends
        for backend in backends:
            backend.prepare(model.backbone, _NO_CACHES)

    def optimizations(self) -> set[Optimization]:
        """Return the optimizations that the backends have really applied to the model's modules."""
        backbone = self.model.backbone
        return {name for backend in self._backends for name in backend.optimizations(backbone)}

    def forward(self, batch: TextBatch) -> np.ndarray:
        """Return a float32 row for each text.

        At most two layers are in flight, which bounds the activations however deep the model is.
        """
        in_flight: list[mx.array] = []

        def around_layer(call: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
            output = call(*args, **kwargs)
            mx.async_eval(output)
            mx.eval(in_flight if self.overlap else output)
            in_flight[:] = [output]
            self.after_layer()
            return output

        with patched(self.model.backbone.layers, around_layer):
            return np.array(self.model(batch))
