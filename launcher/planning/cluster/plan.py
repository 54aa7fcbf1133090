"""Plan a cluster: a Plan for each node's part of the model, and the values that they share.

The layers are divided according to the hardware that the profile declares, never the hardware that
is detected. So every machine computes the same split, even one that is not a node.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from launcher.hardware.machine import Hardware
from launcher.memory.model_spec import ModelSpec
from launcher.planning import derive
from launcher.planning.cluster import rules
from launcher.planning.cluster.costs import ClusterCosts
from launcher.planning.cluster.partition import partition_layers
from launcher.planning.memory_estimate import MemoryEstimate, longest
from launcher.planning.plan import (
    ClusterPlan,
    NodePlan,
    Plan,
    Sized,
    Sizer,
    resolve_for_machine,
    size_models,
)
from launcher.planning.shortfall import find_excess
from launcher.settings.merge import ResolvedSettings
from launcher.settings.node_layers import is_shared

_BATCH_KEYS = (
    "batch.parallel",
    "batch.max_prefill",
    "batch.prefill_step",
    "batch.mixed_prefill_step",
)
_PATH_KEYS = ("model.name", "model.adapter", "model.draft", "prompt_cache.dir", "cluster.nodes")
_MORE_ROOM = "Raise its budget_gib in cluster.nodes, add a node, or use a model with fewer bits."
_MORE_KV = "Raise kv.budget, or leave it out."


@dataclass(frozen=True)
class NodeConfig:
    """One machine and its settings, before any model is sized."""

    profile: str
    hardware: Hardware
    merged: ResolvedSettings
    sizer: Sizer | None
    build: Callable[..., Plan]  # `build_plan`, on this machine

    def with_derived(self, key: str, value: object, reason: str) -> "NodeConfig":
        return replace(self, merged=self.merged.derive(key, value, reason))


def plan_cluster(declared: Sequence[NodeConfig], local: NodeConfig, context: int | None) -> Plan:
    """Return the plan of the `local` node, with every node's plan in its `cluster`.

    `local` may differ from what the profile declares for that rank. The nodes are planned twice:
    first independently, and then with the context and batch limits that all of them can meet.
    """
    rank = local.merged["cluster.rank"].value or 0
    first = declared[0]
    hardware = [node_config.hardware for node_config in declared]
    shared_keys = [key for key in first.merged.history if is_shared(key) and key not in _BATCH_KEYS]
    rules.check_alike([node_config.merged for node_config in declared], shared_keys)
    warnings = rules.check(local.merged, hardware)
    if not rank:
        rules.check_ports(local.merged)
    batches = rules.batches_in_flight(local.merged, hardware)
    node_configs = [
        node_config.with_derived("cluster.batches", *batches) for node_config in declared
    ]
    node_configs[rank] = local.with_derived("cluster.batches", *batches)
    terms = _agreed_settings(first.merged)
    if not local.sizer:
        plans = [node_config.build(node_config.merged) for node_config in node_configs]
        return _assemble(node_configs, plans, rank, ClusterPlan((), terms), warnings)

    whole_spec, parts = _split_model(declared, local.sizer)
    reason = "the same on every node"
    node_configs = [
        node_config.with_derived("model.dtype", whole_spec.dtype, reason)
        for node_config in node_configs
    ]
    independent_plans = _build_plans(node_configs, parts, None)
    limiting = min(
        range(len(independent_plans)),
        key=lambda index: _longest_served([independent_plans[index].fit]),
    )
    max_context = _longest_served([plan.fit for plan in independent_plans])
    for key in _BATCH_KEYS:
        lowest = min(plan.merged[key].value for plan in independent_plans)
        node_configs = [
            node_config.with_derived(key, lowest, "the least of any node")
            for node_config in node_configs
        ]
    if max_context >= independent_plans[0].fit.short_context and not local.merged.set_by_user(
        "kv.max_context"
    ):
        reason = (
            "the model's limit"
            if max_context == whole_spec.context_limit
            else f"rank {limiting}'s room"
        )
        node_configs = [
            node_config.with_derived("kv.max_context", max_context, reason)
            for node_config in node_configs
        ]
    plans = _build_plans(node_configs, parts, context)
    terms |= {
        "model.dtype": whole_spec.dtype,
        "the split": _describe_split([plan.fit.model_spec for plan in plans]),
    }
    limit = local.merged["kv.max_context"].value or whole_spec.context_limit
    cluster = ClusterPlan((), terms, whole_spec, limiting if max_context < limit else None)
    return _assemble(node_configs, plans, rank, cluster, warnings, context)


def serving_problem(plan: Plan) -> str | None:
    """Return why a plan's model cannot be served at any budget, on this node or on another."""
    if plan.model and plan.model.problem:
        return plan.model.problem
    problems = (
        f"Rank {node.rank}: {node.plan.model.problem}"
        for node in (plan.cluster.nodes if plan.cluster else ())
        if node.plan.model and node.plan.model.problem
    )
    return next(problems, None)


def longest_together(estimates: Sequence[MemoryEstimate], requests: int = 1) -> int:
    """Return the longest context at which the cluster's scheduler admits `requests` requests."""

    def holds(context: int) -> bool:
        capacities = [estimate.available_bytes(context) for estimate in estimates]
        costs = ClusterCosts.of([estimate.costs for estimate in estimates], capacities)
        scheduler_admits = (
            costs.request_bytes(context, estimates[0].min_chunk, requests) <= capacities[0]
        )
        return scheduler_admits and all(estimate.holds(context, requests) for estimate in estimates)

    return longest(min(estimate.context_limit for estimate in estimates), holds)


def _longest_served(estimates: Sequence[MemoryEstimate]) -> int:
    """Return the default kv.max_context: the longest that also fits a long chat's snapshot."""
    max_context = longest_together(estimates)
    capacities = [estimate.available_bytes(max_context) for estimate in estimates]
    costs = ClusterCosts.of([estimate.costs for estimate in estimates], capacities)
    return estimates[0].longest_chat(costs, capacities[0], max_context)


def _agreed_settings(resolved: ResolvedSettings) -> dict[str, str]:
    """Return the settings on which all ranks must agree. Paths may differ between machines."""
    keys = [key for key in resolved.history if is_shared(key) and key not in _PATH_KEYS]
    terms = {key: str(resolved[key].value) for key in keys}
    nodes = resolved["cluster.nodes"].value
    terms["model.draft"] = "given" if resolved["model.draft"].value else "None"
    terms["cluster.nodes"] = ", ".join(node["address"] for node in nodes)
    for rank, node in enumerate(nodes):
        terms[f"budget_gib of rank {rank}"] = str(node.get("budget_gib"))
    return terms


def _split_model(node_configs: Sequence[NodeConfig], sizer: Sizer) -> tuple[ModelSpec, list[Sized]]:
    """Return the whole model's spec, and each node's part.

    The model is widened to float32 only if every node would choose that.
    """
    first = node_configs[0]
    model_specs, draft_specs = size_models(
        resolve_for_machine(first.merged, first.hardware)[0], first.hardware, sizer
    )
    rules.check_model(first.merged, model_specs[0])

    def parts(chosen: int, offered: slice) -> list[Sized]:
        """Split the model as sized in dtype `chosen`. Return the parts in the `offered` dtypes."""
        if model_specs[0].shard:
            node_specs = [
                [model_spec.shard for model_spec in model_specs[offered] if model_spec.shard]
            ] * len(node_configs)
        else:
            draft = draft_specs[chosen] if draft_specs else None
            estimates = [
                _estimate_whole_model(node_config, model_specs[chosen], draft)
                for node_config in node_configs
            ]
            cuts = partition_layers(estimates)
            node_specs = [
                [model_spec.part(model_spec.segments[cut]) for model_spec in model_specs[offered]]
                for cut in cuts
            ]
        return [
            (specs, [] if rank else draft_specs[offered]) for rank, specs in enumerate(node_specs)
        ]

    if model_specs[0].dtype != model_specs[-1].dtype:
        plans = _build_plans(node_configs, parts(-1, slice(None)), None)
        if all(plan.fit.model_spec.dtype == model_specs[-1].dtype for plan in plans):
            return model_specs[-1], parts(-1, slice(-1, None))
    return model_specs[0], parts(0, slice(1))


def _estimate_whole_model(
    node_config: NodeConfig, model_spec: ModelSpec, draft: ModelSpec | None
) -> MemoryEstimate:
    """Return a node's estimate as if it held the whole model.

    The size of the tokenizer's file is ignored, since only a machine that has the files knows it.
    """
    resolved, budget, _ = resolve_for_machine(node_config.merged, node_config.hardware)
    settings = derive.for_batching(derive.for_model(resolved, model_spec, draft)[0]).settings
    model_spec = replace(model_spec, tokenizer_file_bytes=None)
    return MemoryEstimate.of(
        budget.bytes,
        node_config.hardware,
        settings,
        model_spec,
        None if settings.cluster.rank else draft,
    )


def _build_plans(
    node_configs: Sequence[NodeConfig], parts: Sequence[Sized], context: int | None
) -> list[Plan]:
    return [
        node_config.build(node_config.merged, sized=part, context=context, advice=False)
        for node_config, part in zip(node_configs, parts, strict=True)
    ]


def _describe_split(parts: Sequence[ModelSpec]) -> str:
    return " + ".join(str(len(part.layers)) for part in parts if part.segments) or "even"


def _assemble(
    node_configs: Sequence[NodeConfig],
    plans: list[Plan],
    rank: int,
    cluster: ClusterPlan,
    warnings: list[str],
    context: int | None = None,
) -> Plan:
    """Return this rank's plan, with the cluster's limits, shortfall and warnings added."""
    local_plan = plans[rank]
    nodes = tuple(
        NodePlan(index, node_configs[index].profile, plan) for index, plan in enumerate(plans)
    )
    cluster = replace(cluster, nodes=nodes)
    if local_plan.model:
        estimates = [plan.fit for plan in plans]
        cluster = replace(
            cluster,
            max_context=longest_together(estimates),
            max_context_parallel=longest_together(estimates, local_plan.settings.batch.parallel),
        )
        local_plan = replace(
            local_plan, model=replace(local_plan.model, shortfall=_shortfall(cluster, context))
        )
    warnings += (
        type(warning)(f"Rank {node.rank}: {warning}")  # a ModelWarning stays one
        for node in nodes
        for warning in node.plan.warnings
        if warning not in local_plan.warnings
    )
    return replace(local_plan, cluster=cluster, warnings=(*local_plan.warnings, *warnings))


def _shortfall(cluster: ClusterPlan, context: int | None) -> str | None:
    """Return an error message if a node, or the nodes together, cannot hold one request."""
    first = cluster.nodes[0].plan
    name = first.settings.cluster.name
    messages = [
        f"On {name(node.rank)}, its part of {model.shortfall}"
        for node in cluster.nodes
        if (model := node.plan.model) and model.shortfall
    ]
    user_context = first.fit.context_limit if first.merged.set_by_user("kv.max_context") else 0
    required = max(context or 0, user_context) or first.fit.short_context
    if not messages and cluster.max_context < required:
        messages = [
            f"{first.fit.model_spec.name} does not fit with one request of {required:,} "
            f"tokens: the nodes hold {cluster.max_context:,} together, and the tightest is "
            f"{name(cluster.limiting or 0)}."
        ]
    capped = not all(node.plan.fit.within_kv_budget(required) for node in cluster.nodes)
    if not messages:
        return None
    advice = _MORE_KV if capped else _MORE_ROOM
    return find_excess(first.fit, first.merged, required) or "\n".join([*messages, advice])
