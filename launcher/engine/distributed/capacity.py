"""The one room that a cluster's scheduler admits against."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from launcher.engine.distributed import wire
from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Failure
from launcher.planning.cluster.costs import ClusterCosts
from launcher.planning.memory_estimate import longest
from launcher.settings.schema import MemorySettings


@dataclass(frozen=True)
class ClusterCapacity(Capacity):
    """Its bytes are counted as `ClusterCosts` does, so messages give one node's real ones."""

    costs: ClusterCosts
    nodes: Sequence[Capacity] = field(kw_only=True)

    @classmethod
    def across(
        cls, config: EngineConfig, own: Capacity, others: Sequence[wire.Measured]
    ) -> "ClusterCapacity":
        assert config.parallel
        rooms = [own]
        for node, told in zip(config.parallel.ranks[1:], others, strict=True):
            costs = replace(node.costs, **told.costs)  # type: ignore[arg-type]
            rooms.append(
                replace(own, available_bytes=told.room_bytes, costs=costs, budget=node.budget)
            )
        together = ClusterCosts.of([r.costs for r in rooms], [r.available_bytes for r in rooms])
        cap = own.kv_budget_bytes and together.count_cap(own.kv_budget_bytes)
        shared = Capacity.of(
            config,
            together,
            config.estimate.room_bytes(config.estimate.context_limit) - own.available_bytes,
        )
        context = longest(
            shared.max_model_len,
            lambda n: not cap or together.model_spec.cache_bytes(n, own.min_chunk) <= cap,
        )
        return cls(**vars(replace(shared, max_model_len=context, kv_budget_bytes=cap)), nodes=rooms)

    def refusal(self, prompt_tokens: int, max_tokens: int | None) -> Failure | None:
        tightest = self._tightest(prompt_tokens + (max_tokens or 1))
        return replace(tightest, max_model_len=self.max_model_len).refusal(
            prompt_tokens, max_tokens
        )

    def held_too_long(self, needed_bytes: int, free_bytes: int, memory: MemorySettings) -> Failure:
        message = (
            f"The request waited {memory.max_wait:g} s (memory.max_wait) for memory that is in use "
            "outside the engine, on one of the cluster's nodes. Each keeps its "
            "memory.host_reserve. Try again."
        )
        return Failure("memory_pressure", message)

    def _tightest(self, context: int) -> Capacity:
        return max(
            self.nodes,
            key=lambda r: r.costs.request_bytes(context, r.min_chunk) / r.available_bytes,
        )
