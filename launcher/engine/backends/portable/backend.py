"""The portable backend: it supports every kind of layer, using only MLX's built-in operations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.nn as nn

from launcher.engine.backends.portable.compiling import compile_feed_forwards, is_compiled
from launcher.engine.backends.portable.cuda_shapes import reshape_matmuls
from launcher.engine.backends.portable.matmul import fuse_projections, is_merged
from launcher.engine.backends.portable.narrow_rope import fix_narrow_rope
from launcher.engine.backends.portable.pages import PageStore
from launcher.engine.backends.portable.slots import SlotStore
from launcher.engine.model.backend import Declined, Forward, KVCachePool, Optimization, StoreType
from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec, LayerKind
from launcher.engine.model.one_bit import has_one_bit_weights
from launcher.engine.model.parallel.tensor_parallel import is_shard
from launcher.engine.model.sampling import Sampler
from launcher.engine.sample.sampler import sample
from launcher.errors import LaunchError
from launcher.planning.derive import ONE_BIT_REFUSAL
from launcher.settings.schema import FastPathSettings

_STORES: dict[LayerKind, StoreType] = {
    "attention": PageStore,
    "latent": PageStore,
    "recurrent": SlotStore,
    "opaque": SlotStore,
}


@dataclass(frozen=True)
class PortableBackend:
    """The `Backend` for Metal, and elsewhere for the layers that have no kernel."""

    fast: FastPathSettings
    scratch_bytes: float = math.inf  # the temporary memory that `prepare` may use
    on_cuda: bool = False

    prefers_packed = False

    def prepare(self, model: nn.Module, cache_layout: CacheLayout) -> None:
        if self.on_cuda:
            fix_narrow_rope()
        if self.fast.linear_kernels or self.fast.cpu_kernels:  # another backend has the matmuls
            return
        if self.on_cuda and has_one_bit_weights(model):
            raise LaunchError(ONE_BIT_REFUSAL)
        if self.fast.fused_projections:
            fuse_projections(model, self.scratch_bytes, self.on_cuda)
        if self.on_cuda:
            reshape_matmuls(model)
        # A graph runner traces the whole step itself. A tensor-parallel shard cannot be traced
        # until its ranks are connected.
        if not (self.fast.compiled_decode or is_shard(model)):
            compile_feed_forwards(model)

    def optimizations(self, model: nn.Module) -> Iterator[Optimization]:
        for module in model.modules():
            if is_merged(module):
                yield "merged projections"
            if is_compiled(module):
                yield "compiled MLP"

    def store_for(self, layer: LayerCacheSpec) -> StoreType:
        return _STORES[layer.kind]

    def replay(self, forward: Forward, stores: Sequence[KVCachePool]) -> Declined:
        return Declined("its operations depend on each row's length")

    def sampler(self) -> Sampler:
        return sample
