"""The backend that takes every layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.portable.compiling import compile_feed_forwards
from launcher.engine.backends.portable.matmul import flatten_inputs, fuse_projections
from launcher.engine.backends.portable.pages import PageStore
from launcher.engine.backends.portable.slots import SlotStore
from launcher.engine.model.backend import Declined, Forward, KVCachePool, StoreType
from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec, LayerKind
from launcher.engine.model.parallel.tensor_parallel import is_shard
from launcher.settings.schema import FastPathSettings

_STORES: dict[LayerKind, StoreType] = {
    "attention": PageStore,
    "latent": PageStore,
    "recurrent": SlotStore,
    "opaque": SlotStore,
}


@dataclass(frozen=True)
class PortableBackend:
    fast: FastPathSettings
    scratch_bytes: float = math.inf  # that `prepare` may take for a moment

    prefers_packed = False

    def prepare(self, model: nn.Module, structure: CacheLayout) -> None:
        if self.fast.linear_kernels:  # another backend has taken the products
            return
        on_cuda = mx.cuda.is_available() and mx.default_device() == mx.gpu
        if self.fast.fused_projections:
            fuse_projections(model, self.scratch_bytes, flatten=on_cuda)
        if on_cuda:
            flatten_inputs(model)
        # A replay traces the whole step, and a shard cannot be traced until it is linked.
        if not (self.fast.compiled_decode or is_shard(model)):
            compile_feed_forwards(model)

    def store_for(self, layer: LayerCacheSpec) -> StoreType:
        return _STORES[layer.kind]

    def replay(self, forward: Forward, stores: Sequence[KVCachePool]) -> Declined:
        return Declined("its operations depend on each row's length")
