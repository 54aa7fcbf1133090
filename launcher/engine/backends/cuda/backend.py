"""The CUDA backend's entry point, which applies the fast paths that the settings turn on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.nn as nn

from launcher.engine.backends.cuda.block_pool import BlockPool
from launcher.engine.backends.cuda.fusion import fuse_projections
from launcher.engine.backends.cuda.gated_delta import speed_up_gated_delta
from launcher.engine.backends.cuda.graph_runner import CudaGraphRunner
from launcher.engine.backends.cuda.latent_attention import LatentStore
from launcher.engine.backends.cuda.linear import speed_up_linears
from launcher.engine.backends.cuda.paged_attention import PagedStore
from launcher.engine.backends.cuda.recurrent import RecurrentStore
from launcher.engine.backends.cuda.sampler import sample
from launcher.engine.model.backend import (
    Declined,
    Forward,
    GraphRunner,
    KVCachePool,
    Optimization,
    StoreType,
)
from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec, LayerKind, ViewKind
from launcher.engine.model.sampling import Sampler
from launcher.settings.schema import FastPathSettings

_STORES: dict[LayerKind | ViewKind, type[BlockPool]] = {
    "attention": PagedStore,
    "mla": LatentStore,
    "recurrent": RecurrentStore,
}
_WITHOUT_KERNEL = {"latent": "its kind of attention", "opaque": "opaque layers"}
# The private attribute that each optimization leaves on a module that it has taken over.
_MARKERS: dict[Optimization, str] = {
    "matmul kernels": "_matrix",
    "gated MLP": "_inner",
    "gated experts": "_experts",
    "MoE routing": "_mixture",
    "gated delta prefill": "_has_prefill_kernels",
}


@dataclass(frozen=True)
class CudaBackend:
    """Implements `Backend` with the kernels of this package."""

    fast: FastPathSettings

    @property
    def prefers_packed(self) -> bool:
        """The paged kernels take a flat list of tokens, even for a single sequence."""
        return bool(self.fast.paged_attention)

    def prepare(self, model: nn.Module, cache_layout: CacheLayout) -> None:
        """Patch the model's modules to run on the kernels."""
        if self.fast.linear_kernels:
            speed_up_linears(model)
        if self.fast.fused_projections:
            fuse_projections(model)
        if self.fast.paged_attention:
            speed_up_gated_delta(model)

    def optimizations(self, model: nn.Module) -> Iterator[Optimization]:
        """Yield the optimizations that `prepare` applied, once for each module that has one."""
        for module in model.modules():
            attributes = vars(module)
            yield from (name for name, marker in _MARKERS.items() if attributes.get(marker))
            merged = attributes.get("_siblings")
            if merged and merged.num_layers > 1:
                yield "merged projections"

    def store_for(self, layer: LayerCacheSpec) -> StoreType | Declined:
        """Return the class that stores this layer's cache, or the reason why there is none."""
        if not self.fast.paged_attention:
            return Declined("fast.paged_attention is off")
        store_type = _STORES.get(layer.view or layer.kind)
        if not store_type:
            return Declined(f"there is no kernel for {_WITHOUT_KERNEL[layer.kind]}")
        return store_type.decline(layer) or store_type

    def replay(self, forward: Forward, stores: Sequence[KVCachePool]) -> GraphRunner | Declined:
        """Return a CUDA graph runner, whose graphs are cut around any layer without a kernel."""
        if not self.fast.compiled_decode:
            return Declined("fast.compiled_decode is off")
        eager_layers = [store.layer for store in stores if not isinstance(store, BlockPool)]
        if len(eager_layers) == len(stores) or not all(layer.can_defer for layer in eager_layers):
            return Declined("a layer has no kernel, and a graph cannot be cut around it")
        return CudaGraphRunner(forward, bool(self.fast.fused_blocks), bool(eager_layers))

    def sampler(self) -> Sampler | Declined:
        return sample if self.fast.fused_sampling else Declined("fast.fused_sampling is off")
