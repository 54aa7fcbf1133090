"""Several nodes as one, so that a single scheduler can admit against the tightest of them.

Every byte is counted in rank 0's room: what takes a tenth of a node's room counts as a tenth of
rank 0's. Each kind of state, and each step's working memory, is priced where it weighs most.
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
    nodes: tuple[tuple[Costs, float], ...] = ()  # each with what one of its bytes counts for

    @classmethod
    def of(cls, costs: Sequence[Costs], room_bytes: Sequence[int]) -> "ClusterCosts":
        scales = [max(room_bytes[0], 1) / max(size, 1) for size in room_bytes]
        nodes = tuple(zip(costs, scales, strict=True))
        layers: dict[KVCacheSpec, float] = defaultdict(float)
        for own, scale in nodes:
            for group in own.model_spec.caches:
                layers[_kind(group)] = max(layers[_kind(group)], group.layers * scale)
        groups = tuple(
            replace(g, layers=math.ceil(n), layer_bytes=math.ceil(n * g.layer_bytes / math.ceil(n)))
            for g, n in layers.items()
        )
        copied = _most(own.context_bytes * scale for own, scale in nodes)
        shape = replace(costs[0].model_spec, caches=groups)
        return cls(shape, 0, 0, 0, copied, padded=_padded(nodes), nodes=nodes)

    @property
    def scales(self) -> list[float]:
        return [scale for _, scale in self.nodes]

    def count_cap(self, size_bytes: int) -> int:
        """A cap on counted bytes of state that keeps each node's own within `size_bytes`."""
        most: dict[KVCacheSpec, int] = defaultdict(int)
        for group in chain.from_iterable(own.model_spec.caches for own, _ in self.nodes):
            most[_kind(group)] = max(most[_kind(group)], group.layers * group.layer_bytes)
        pairs = zip(self.model_spec.caches, most.values(), strict=True)
        caps = (size_bytes * g.layers * g.layer_bytes // real for g, real in pairs if real)
        return min(caps, default=size_bytes)

    def prefill_bytes(self, chunks: Iterable[tuple[int, int]]) -> int:
        chunks = list(chunks)
        return _most(own.prefill_bytes(chunks) * scale for own, scale in self.nodes)

    def decode_bytes(self, rows: Sequence[tuple[int, bool]]) -> int:
        return _most(own.decode_bytes(rows) * scale for own, scale in self.nodes)

    def scoring_bytes(self, tokens: int) -> int:
        return _most(own.scoring_bytes(tokens) * scale for own, scale in self.nodes)

    def working_bytes(self, context: int, chunk: int, requests: int = 1) -> int:
        return _most(own.working_bytes(context, chunk, requests) * s for own, s in self.nodes)


def _padded(nodes: Sequence[tuple[Costs, float]]) -> dict[KVCacheGroup, PaddedPool]:
    pools: dict[KVCacheGroup, list[tuple[PaddedPool, float]]] = defaultdict(list)
    for own, scale in nodes:
        for pool, each in own.padded.items():
            pools[pool].append((each, scale))
    return {
        pool: PaddedPool(_most(x.block_bytes * s for x, s in own), min(x.layers for x, _ in own))
        for pool, own in pools.items()
    }


def _kind(group: KVCacheSpec) -> KVCacheSpec:
    return replace(group, layers=0)


def _most(sizes: Iterable[float]) -> int:
    return math.ceil(max(sizes))
