"""The plan of a cluster: a Plan for each node's part of the model, and what they have in common.

The layers are shared out by what the profile declares, never by what a machine finds. So every
machine, and a laptop too, comes to the same split.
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
    fit_machine,
    size_models,
)
from launcher.planning.shortfall import find_excess
from launcher.settings.merge import ResolvedSettings
from launcher.settings.node_layers import is_shared

_BATCH = ("batch.parallel", "batch.max_prefill", "batch.prefill_step", "batch.mixed_prefill_step")
_PATHS = ("model.name", "model.adapter", "model.draft", "prompt_cache.dir", "cluster.nodes")
_MORE_ROOM = "Raise its budget_gib in cluster.nodes, add a node, or use a model with fewer bits."
_MORE_KV = "Raise kv.budget, or leave it out."


@dataclass(frozen=True)
class NodeConfig:
    """A machine and its settings, before any model."""

    profile: str
    hardware: Hardware
    merged: ResolvedSettings
    sizer: Sizer | None
    build: Callable[..., Plan]  # `build_plan`, on this machine

    def deriving(self, key: str, value: object, reason: str) -> "NodeConfig":
        return replace(self, merged=self.merged.derive(key, value, reason))


def plan_cluster(declared: Sequence[NodeConfig], own: NodeConfig, context: int | None) -> Plan:
    """The plan of the `own` node, which may differ from what is declared of it."""
    rank, first = own.merged["cluster.rank"].value or 0, declared[0]
    hardware = [seat.hardware for seat in declared]
    shared = [key for key in first.merged.history if is_shared(key) and key not in _BATCH]
    rules.check_alike([seat.merged for seat in declared], shared)
    warnings = rules.check(own.merged, hardware)
    if not rank:
        rules.check_ports(own.merged)
    batches = rules.batches_in_flight(own.merged, hardware)
    seats = [seat.deriving("cluster.batches", *batches) for seat in declared]
    seats[rank] = own.deriving("cluster.batches", *batches)
    terms = _terms(first.merged)
    if not own.sizer:
        plans = [seat.build(seat.merged) for seat in seats]
        return _assemble(seats, plans, rank, ClusterPlan((), terms), warnings)

    whole, parts = _divide(declared, own.sizer)
    reason = "the same on every node"
    seats = [seat.deriving("model.dtype", whole.dtype, reason) for seat in seats]
    apart = _build(seats, parts, None)
    limiting = min(range(len(apart)), key=lambda n: _longest_served([apart[n].fit]))
    most = _longest_served([plan.fit for plan in apart])
    for key in _BATCH:
        least = min(plan.merged[key].value for plan in apart)
        seats = [seat.deriving(key, least, "the least of any node") for seat in seats]
    if most >= apart[0].fit.short_context and not own.merged.set_by_user("kv.max_context"):
        reason = "the model's limit" if most == whole.context_limit else f"rank {limiting}'s room"
        seats = [seat.deriving("kv.max_context", most, reason) for seat in seats]
    plans = _build(seats, parts, context)
    terms |= {"model.dtype": whole.dtype, "the split": _split([p.fit.model_spec for p in plans])}
    limit = own.merged["kv.max_context"].value or whole.context_limit
    cluster = ClusterPlan((), terms, whole, limiting if most < limit else None)
    return _assemble(seats, plans, rank, cluster, warnings, context)


def longest_together(fits: Sequence[MemoryEstimate], requests: int = 1) -> int:
    """The longest context that the cluster's one scheduler can admit so many requests of."""

    def holds(context: int) -> bool:
        rooms = [fit.room_bytes(context) for fit in fits]
        costs = ClusterCosts.of([fit.costs for fit in fits], rooms)
        together = costs.request_bytes(context, fits[0].min_chunk, requests) <= rooms[0]
        return together and all(fit.holds(context, requests) for fit in fits)

    return longest(min(fit.context_limit for fit in fits), holds)


def _longest_served(fits: Sequence[MemoryEstimate]) -> int:
    most = longest_together(fits)
    rooms = [fit.room_bytes(most) for fit in fits]
    return fits[0].longest_chat(ClusterCosts.of([f.costs for f in fits], rooms), rooms[0], most)


def _terms(merged: ResolvedSettings) -> dict[str, str]:
    """The shared settings, without paths, which are each machine's own."""
    keys = [key for key in merged.history if is_shared(key) and key not in _PATHS]
    terms, nodes = {key: str(merged[key].value) for key in keys}, merged["cluster.nodes"].value
    terms["model.draft"] = "given" if merged["model.draft"].value else "None"
    terms["cluster.nodes"] = ", ".join(node["address"] for node in nodes)
    for rank, node in enumerate(nodes):
        terms[f"budget_gib of rank {rank}"] = str(node.get("budget_gib"))
    return terms


def _divide(seats: Sequence[NodeConfig], sizer: Sizer) -> tuple[ModelSpec, list[Sized]]:
    """The whole model and each node's part. It is widened only if every node would widen it."""
    first = seats[0]
    shapes, drafts = size_models(
        fit_machine(first.merged, first.hardware)[0], first.hardware, sizer
    )
    rules.check_model(first.merged, shapes[0])

    def parts(chosen: int, offered: slice) -> list[Sized]:
        if shapes[0].shard:
            own = [[shape.shard for shape in shapes[offered] if shape.shard]] * len(seats)
        else:
            draft = drafts[chosen] if drafts else None
            cuts = partition_layers([_whole_on(s, shapes[chosen], draft) for s in seats])
            own = [[shape.part(shape.segments[cut]) for shape in shapes[offered]] for cut in cuts]
        return [(each, [] if rank else drafts[offered]) for rank, each in enumerate(own)]

    if shapes[0].dtype != shapes[-1].dtype:
        plans = _build(seats, parts(-1, slice(None)), None)
        if all(plan.fit.model_spec.dtype == shapes[-1].dtype for plan in plans):
            return shapes[-1], parts(-1, slice(-1, None))
    return shapes[0], parts(0, slice(1))


def _whole_on(seat: NodeConfig, shape: ModelSpec, draft: ModelSpec | None) -> MemoryEstimate:
    """The tokenizer's size is left out, since only a machine that has the files knows it."""
    merged, budget, _ = fit_machine(seat.merged, seat.hardware)
    settings = derive.for_batching(derive.for_model(merged, shape, draft)[0]).settings
    shape = replace(shape, tokenizer_file_bytes=None)
    return MemoryEstimate.of(
        budget.bytes, seat.hardware, settings, shape, None if settings.cluster.rank else draft
    )


def _build(seats: Sequence[NodeConfig], parts: Sequence[Sized], context: int | None) -> list[Plan]:
    return [
        seat.build(seat.merged, sized=part, context=context, advice=False)
        for seat, part in zip(seats, parts, strict=True)
    ]


def _split(parts: Sequence[ModelSpec]) -> str:
    return " + ".join(str(len(each.layers)) for each in parts if each.segments) or "even"


def _assemble(
    seats: Sequence[NodeConfig],
    plans: list[Plan],
    rank: int,
    cluster: ClusterPlan,
    warnings: list[str],
    context: int | None = None,
) -> Plan:
    own = plans[rank]
    nodes = tuple(NodePlan(n, seats[n].profile, plan) for n, plan in enumerate(plans))
    cluster = replace(cluster, nodes=nodes)
    if own.model:
        fits = [plan.fit for plan in plans]
        cluster = replace(
            cluster,
            max_context=longest_together(fits),
            max_context_parallel=longest_together(fits, own.settings.batch.parallel),
        )
        own = replace(own, model=replace(own.model, shortfall=_shortfall(cluster, context)))
    warnings += (
        f"Rank {node.rank}: {warning}"
        for node in nodes
        for warning in node.plan.warnings
        if warning not in own.warnings
    )
    return replace(own, cluster=cluster, warnings=(*own.warnings, *warnings))


def _shortfall(cluster: ClusterPlan, context: int | None) -> str | None:
    first = cluster.nodes[0].plan
    name = first.settings.cluster.name
    faults = [
        f"On {name(node.rank)}, its part of {model.shortfall}"
        for node in cluster.nodes
        if (model := node.plan.model) and model.shortfall
    ]
    promised = first.fit.context_limit if first.merged.set_by_user("kv.max_context") else 0
    required = max(context or 0, promised) or first.fit.short_context
    if not faults and cluster.max_context < required:
        faults = [
            f"{first.fit.model_spec.name} does not fit with one request of {required:,} "
            "tokens: the "
            f"nodes hold {cluster.max_context:,} together, and the tightest is "
            f"{name(cluster.limiting or 0)}."
        ]
    capped = not all(node.plan.fit.within_kv_budget(required) for node in cluster.nodes)
    if faults and (excess := find_excess(first.fit, first.merged, required)):
        return excess
    return "\n".join([*faults, _MORE_KV if capped else _MORE_ROOM]) if faults else None
