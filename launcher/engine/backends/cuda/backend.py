"""The backend that runs our own kernels, on the layers that the plan's fast paths cover."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda import paged
from launcher.engine.backends.cuda.blocks import fuse_blocks
from launcher.engine.backends.cuda.fusion import fuse_projections
from launcher.engine.backends.cuda.linear import speed_up_linears
from launcher.engine.backends.cuda.replay import Replay
from launcher.engine.model.backend import Declined, Forward, StateStore, StoreType
from launcher.engine.model.layers import Layer, Structure
from launcher.engine.model.layout import Layout
from launcher.settings.schema import Fast


@dataclass(frozen=True)
class CudaBackend:
    fast: Fast

    @property
    def prefers_packed(self) -> bool:
        return bool(self.fast.paged_attention)

    def prepare(self, model: nn.Module, structure: Structure) -> None:
        if self.fast.linear_kernels:
            speed_up_linears(model)
        if self.fast.fused_projections:
            fuse_projections(model)
        if self.fast.fused_blocks:
            taken = [x for x in structure.layers if not isinstance(self.store_for(x), Declined)]
            for size in {layer.keys.size for layer in taken}:
                fuse_blocks(model, size)

    def store_for(self, layer: Layer) -> StoreType | Declined:
        if not self.fast.paged_attention:
            return Declined("fast.paged_attention is off")
        return paged.decline(layer) or paged.PagedStore

    def replay(self, forward: Forward, stores: Sequence[StateStore]) -> Forward | Declined:
        """With all state behind addresses, a step is a function of its tokens and tables alone."""
        if not self.fast.compiled_decode:
            return Declined("fast.compiled_decode is off")
        if not all(isinstance(store, paged.PagedStore) for store in stores):
            return Declined("a layer has no kernel")

        def step(tokens: mx.array, *tables: mx.array) -> mx.array:
            rows = len(tokens)
            positions = paged.positions(tables[0], rows)
            return forward(tokens, Layout([], [1] * rows, True, positions), tables)

        replay = Replay(step)
        return lambda tokens, _, tables: replay(tokens, *tables)
