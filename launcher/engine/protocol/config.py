"""The part of a Plan that one engine needs in order to start."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from launcher.hardware.machine import Hardware
from launcher.memory.costs import Costs
from launcher.planning import derive
from launcher.planning.budget import Budget
from launcher.planning.memory_estimate import MemoryEstimate
from launcher.planning.plan import Plan
from launcher.settings.merge import ResolvedSettings
from launcher.settings.schema import Settings


@dataclass(frozen=True)
class RankConfig:
    """What rank 0 needs to know about one rank of its cluster."""

    budget: Budget
    costs: Costs  # as planned, for this rank's part of the model
    compiles_kernels: bool


@dataclass(frozen=True)
class ParallelConfig:
    """The cluster that an engine is one rank of."""

    ranks: tuple[RankConfig, ...]  # indexed by rank
    fingerprint: Mapping[str, str]  # the planned values that all ranks must agree on


@dataclass(frozen=True)
class EngineConfig:
    """The settings, budget and memory estimate of one engine: one model, on one machine."""

    hardware: Hardware
    resolved: ResolvedSettings = field(repr=False)
    budget: Budget
    estimate: MemoryEstimate
    ledger_context: int  # the context length that the plan's ledger was computed for
    mlx_environ: Mapping[str, str]  # the variables to set before MLX is imported
    process_environ: Mapping[str, str] = field(repr=False)  # all variables of an engine process
    parallel: ParallelConfig | None  # None unless the engine is a rank of a cluster

    @classmethod
    def from_plan(cls, plan: Plan) -> "EngineConfig":
        """Extract the config from the plan of a single model, or of one rank of a cluster.

        When several models are served, pass the `plan` of one `ModelEntry`.
        """
        estimate = plan.fit  # raises if the plan has no model
        assert plan.model
        parallel = None
        if plan.cluster:
            rank_plans = [node.plan for node in plan.cluster.nodes]
            ranks = tuple(
                RankConfig(rank.budget, rank.fit.costs, rank.hardware.backend.compiles_kernels)
                for rank in rank_plans
            )
            parallel = ParallelConfig(ranks, plan.cluster.terms)
        return cls(
            hardware=plan.hardware,
            resolved=plan.merged,
            budget=plan.budget,
            estimate=estimate,
            ledger_context=plan.model.context,
            mlx_environ={name: origin.value for name, origin in plan.environment.items()},
            process_environ=plan.engine_environ,
            parallel=parallel,
        )

    @property
    def settings(self) -> Settings:
        return self.resolved.settings

    def without_fast_path(self, key: str, reason: str) -> "EngineConfig":
        """Return a copy with the fast path `key` turned off, and every fast path that needs it.

        Memory is estimated again, because the fallbacks have different costs.
        """
        resolved = derive.for_batching(self.resolved.derive(key, False, reason))
        previous = self.estimate
        estimate = MemoryEstimate.of(
            previous.budget_bytes,
            previous.hardware,
            resolved.settings,
            previous.model_spec,
            previous.draft.model_spec if previous.draft else None,
            previous.with_server,
        )
        return replace(self, resolved=resolved, estimate=estimate)
