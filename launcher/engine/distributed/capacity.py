"""Combine the ranks' capacities into the one that a cluster's scheduler admits against."""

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
    """The capacity of a whole cluster.

    Its byte counts are scaled to rank 0's memory (see `ClusterCosts`) and would mislead a user, so
    error messages quote the real figures of one node, or none.
    """

    costs: ClusterCosts
    nodes: Sequence[Capacity] = field(kw_only=True)  # by rank, in real bytes

    @classmethod
    def across(
        cls, config: EngineConfig, local: Capacity, measurements: Sequence[wire.Measured]
    ) -> "ClusterCapacity":
        """Combine rank 0's `local` capacity with the measurements of ranks 1 and up."""
        assert config.parallel
        nodes = [local]
        for rank, measured in zip(config.parallel.ranks[1:], measurements, strict=True):
            costs = replace(rank.costs, **measured.costs)  # type: ignore[arg-type]
            nodes.append(
                replace(
                    local, available_bytes=measured.available_bytes, costs=costs, budget=rank.budget
                )
            )
        cluster_costs = ClusterCosts.of(
            [node.costs for node in nodes], [node.available_bytes for node in nodes]
        )
        kv_budget_bytes = local.kv_budget_bytes and cluster_costs.count_cap(local.kv_budget_bytes)
        planned_bytes = config.estimate.available_bytes(config.estimate.context_limit)
        combined = Capacity.of(config, cluster_costs, planned_bytes - local.available_bytes)

        def within_kv_budget(length: int) -> bool:
            if not kv_budget_bytes:
                return True
            return cluster_costs.model_spec.cache_bytes(length, local.min_chunk) <= kv_budget_bytes

        max_model_len = longest(combined.max_model_len, within_kv_budget)
        combined = replace(combined, max_model_len=max_model_len, kv_budget_bytes=kv_budget_bytes)
        return cls(**vars(combined), nodes=nodes)

    def refusal(self, prompt_tokens: int, max_tokens: int | None) -> Failure | None:
        tightest = self._tightest_node(prompt_tokens + (max_tokens or 1))
        tightest = replace(tightest, max_model_len=self.max_model_len)
        return tightest.refusal(prompt_tokens, max_tokens)

    def held_too_long(self, needed_bytes: int, free_bytes: int, memory: MemorySettings) -> Failure:
        message = (
            f"The request waited {memory.max_wait:g} s (memory.max_wait) for memory that is in use "
            "outside the engine, on one of the cluster's nodes. Each keeps its "
            "memory.host_reserve. Try again."
        )
        return Failure("memory_pressure", message)

    def _tightest_node(self, context: int) -> Capacity:
        """Return the node on which a request of this length takes the largest share of memory."""

        def share(node: Capacity) -> float:
            return node.costs.request_bytes(context, node.min_chunk) / node.available_bytes

        return max(self.nodes, key=share)
