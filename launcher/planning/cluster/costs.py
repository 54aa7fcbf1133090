"""Combine the nodes' memory costs, so that one scheduler can admit against the fullest node.

Every size is scaled to rank 0's capacity: what takes a tenth of a node's capacity counts as a tenth
of rank 0's. Each kind of cache, and each step's working memory, is charged at its highest scaled
cost on any node.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from launcher.memory.costs import Costs
from launcher.memory.model_spec import KVCacheGroup, KVCacheSpec
from launcher.memory.padding import PaddedPool


@dataclass(frozen=True)
class ClusterCosts(Costs):
    """The `Costs` of a whole cluster, in bytes that are scaled to rank 0's capacity."""

    nodes: tuple[tuple[Costs, float], ...] = ()  # each node's costs, and its scale factor

    @classmethod
    def of(cls, costs: Sequence[Costs], available_bytes: Sequence[int]) -> "ClusterCosts":
        """Combine the nodes' costs. `available_bytes` has each node's capacity, in rank order."""
        scales = [max(available_bytes[0], 1) / max(size, 1) for size in available_bytes]
        nodes = tuple(zip(costs, scales, strict=True))
        layers: dict[KVCacheSpec, float] = defaultdict(float)
        for node_costs, scale in nodes:
            for cache in node_costs.model_spec.caches:
                layers[_kind(cache)] = max(layers[_kind(cache)], cache.layers * scale)
        caches = tuple(_with_layers(cache, num_layers) for cache, num_layers in layers.items())
        context_bytes = _max_bytes(node_costs.context_bytes * scale for node_costs, scale in nodes)
        model_spec = replace(costs[0].model_spec, caches=caches)
        score_bytes = max(node_costs.score_bytes for node_costs in costs)  # for the score limit
        return cls(
            model_spec,
            0,
            0,
            score_bytes,
            context_bytes,
            masked_windows=tuple({window for node in costs for window in node.masked_windows}),
            padded=_combine_padding(nodes),
            nodes=nodes,
        )

    @property
    def scales(self) -> list[float]:
        return [scale for _, scale in self.nodes]

    def count_cap(self, size_bytes: int) -> int:
        """Convert a cache limit to scaled bytes, such that no node holds more than `size_bytes`."""
        largest_bytes: dict[KVCacheSpec, int] = defaultdict(int)
        for cache in chain.from_iterable(
            node_costs.model_spec.caches for node_costs, _ in self.nodes
        ):
            largest_bytes[_kind(cache)] = max(
                largest_bytes[_kind(cache)], cache.layers * cache.layer_bytes
            )
        pairs = zip(self.model_spec.caches, largest_bytes.values(), strict=True)
        caps = (
            size_bytes * scaled.layers * scaled.layer_bytes // real_bytes
            for scaled, real_bytes in pairs
            if real_bytes
        )
        return min(caps, default=size_bytes)

    def prefill_bytes(self, chunks: Iterable[tuple[int, int]]) -> int:
        chunks = list(chunks)
        return _max_bytes(
            node_costs.prefill_bytes(chunks) * scale for node_costs, scale in self.nodes
        )

    def decode_bytes(self, seqs: Sequence[tuple[int, bool]], num_draft_tokens: int = 0) -> int:
        return _max_bytes(
            node_costs.decode_bytes(seqs, num_draft_tokens) * scale
            for node_costs, scale in self.nodes
        )

    def scoring_bytes(self, num_tokens: int) -> int:
        return _max_bytes(
            node_costs.scoring_bytes(num_tokens) * scale for node_costs, scale in self.nodes
        )

    def working_bytes(self, context: int, chunk: int, requests: int = 1) -> int:
        return _max_bytes(
            node_costs.working_bytes(context, chunk, requests) * scale
            for node_costs, scale in self.nodes
        )


def _combine_padding(nodes: Sequence[tuple[Costs, float]]) -> dict[KVCacheGroup, PaddedPool]:
    """Combine the nodes' padding, taking the costliest case for each KV cache group."""
    pools: dict[KVCacheGroup, list[tuple[PaddedPool, float]]] = defaultdict(list)
    for node_costs, scale in nodes:
        for cache_group, pool in node_costs.padded.items():
            pools[cache_group].append((pool, scale))
    return {
        cache_group: PaddedPool(
            _max_bytes(pool.block_bytes * scale for pool, scale in node_pools),
            min(pool.layers for pool, _ in node_pools),
        )
        for cache_group, node_pools in pools.items()
    }


def _with_layers(cache: KVCacheSpec, num_layers: float) -> KVCacheSpec:
    """Round a scaled layer count up, and shrink each layer so that the total size stays."""
    whole_layers = math.ceil(num_layers)
    layer_bytes = math.ceil(num_layers * cache.layer_bytes / whole_layers)
    return replace(cache, layers=whole_layers, layer_bytes=layer_bytes)


def _kind(cache: KVCacheSpec) -> KVCacheSpec:
    """Return a key that is equal for caches that differ only in their number of layers."""
    return replace(cache, layers=0)


def _max_bytes(sizes: Iterable[float]) -> int:
    return math.ceil(max(sizes))
