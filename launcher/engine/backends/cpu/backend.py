"""The CPU backend's entry point."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.nn as nn

from launcher.engine.backends.cpu import kernel
from launcher.engine.backends.cpu.attention import CpuPageStore
from launcher.engine.backends.cpu.block_pool import BlockPool
from launcher.engine.backends.cpu.dense_attention import with_dense_attention
from launcher.engine.backends.cpu.linear import matmul_of, merge_projections, speed_up_linears
from launcher.engine.backends.cpu.mla import CpuLatentStore
from launcher.engine.backends.cpu.operations import with_fast_operations
from launcher.engine.backends.cpu.recurrent import CpuSlotStore
from launcher.engine.backends.cpu.replay import Replayer
from launcher.engine.backends.cpu.sampler import sample
from launcher.engine.model.backend import (
    Declined,
    Forward,
    KVCachePool,
    Optimization,
    StoreType,
    TappedForward,
)
from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec
from launcher.engine.model.mlx_lm_compat import SwitchGLU
from launcher.engine.model.parallel.tensor_parallel import is_shard
from launcher.engine.model.patching import patch
from launcher.engine.model.sampling import Sampler
from launcher.settings.schema import FastPathSettings

_STORES: dict[str, type[BlockPool]] = {
    "attention": CpuPageStore,
    "mla": CpuLatentStore,
    "recurrent": CpuSlotStore,
}


@dataclass(frozen=True)
class CpuBackend:
    """Implements `Backend` with the kernels of this package."""

    fast: FastPathSettings

    prefers_packed = True  # the kernels take a flat list of tokens, even for a single sequence

    def load(self) -> None:
        """Compile or load the kernels. Raise RuntimeError if that fails."""
        kernel.load(self.fast.cpu_threads or 1)

    def prepare(self, model: nn.Module, cache_layout: CacheLayout) -> None:
        self.load()
        speed_up_linears(model)
        if self.fast.fused_projections:
            merge_projections(model)
        patch(model, with_fast_operations)
        if not cache_layout.layers:  # a pooling model, whose attention no store sees
            patch(model, with_dense_attention)

    def prepare_tower(self, tower: nn.Module) -> None:
        """Put a vision tower's matmuls, norms and attention on the kernels."""
        self.load()
        speed_up_linears(tower)
        patch(tower, with_fast_operations)
        patch(tower, with_dense_attention)

    def optimizations(self, model: nn.Module) -> Iterator[Optimization]:
        for module in model.modules():
            if matmul_of(module):
                yield "matmul kernels"
            if vars(module).get("_cpu_merged"):
                yield "merged projections"
            if "_cpu_gate_up" in vars(module):
                yield "gated experts" if isinstance(module, SwitchGLU) else "gated MLP"

    def store_for(self, layer: LayerCacheSpec) -> StoreType | Declined:
        store_type = _STORES.get(layer.view or layer.kind)
        if not store_type:
            return Declined("its own code works on its cache")
        return store_type.decline(layer) or store_type

    def taped(self, model: nn.Module, forward: TappedForward) -> TappedForward | None:
        """A tensor-parallel shard has no tape, since its ranks connect only after it has run."""
        return None if is_shard(model) else Replayer(forward)

    def replay(self, forward: Forward, stores: Sequence[KVCachePool]) -> Declined:
        return Declined("it replays passes from tapes instead")

    def sampler(self) -> Sampler:
        return sample
