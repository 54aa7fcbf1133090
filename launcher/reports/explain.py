"""The Plan as JSON: what `launch explain --json` prints and `GET /v1/plan` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from launcher.hardware.machine import Hardware
from launcher.memory.model_spec import ModelSpec
from launcher.planning.plan import (
    ClusterPlan,
    ModelEntry,
    ModelPlan,
    MultiModelPlan,
    NodePlan,
    Plan,
)
from launcher.settings.declarations import BUDGET_KEYS, DECLARATIONS, MASK
from launcher.settings.layers import Origin
from launcher.settings.merge import ResolvedSettings

SCHEMA = 1


def explain(plan: Plan) -> dict[str, Any]:
    """Describe a plan in plain data. Sizes are integer bytes, and secrets are masked."""
    budget, lineup, cluster = plan.budget, plan.lineup, plan.cluster
    return {
        "schema": SCHEMA,
        "profile": plan.profile,
        "hardware": _hardware(plan.hardware),
        "budget": asdict(budget),
        **_engine(plan),
        "model": _model(plan.model) | _whole(plan) if plan.model else None,
        "models": {each.name: _member(each) for each in lineup.members} if lineup else {},
        "sharing": _sharing(lineup) if lineup else None,
        "nodes": [_node(each, cluster) for each in cluster.nodes] if cluster else [],
        "warnings": list(plan.warnings),
    }


def with_readings(
    document: dict[str, Any],
    settings: Mapping[str, object],
    environment: Mapping[str, str],
    measured: Mapping[str, int],
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    """The same document, or entry of its `models`, with what a running engine reports."""

    def read_back(table: dict[str, Any], values: Mapping[str, object]) -> dict[str, Any]:
        return {k: row | {"value": values.get(k, row["value"])} for k, row in table.items()}

    return document | {
        "settings": read_back(document["settings"], settings),
        "environment": read_back(document["environment"], environment),
        "ledger": with_measurements(document["ledger"], measured),
        "warnings": [*document["warnings"], *warnings],
    }


def with_measurements(
    ledger: list[dict[str, Any]], measured: Mapping[str, int]
) -> list[dict[str, Any]]:
    return [
        line | {"measured_bytes": measured[line["name"]]} if line["name"] in measured else line
        for line in ledger
    ]


def _hardware(hardware: Hardware) -> dict[str, Any]:
    return {
        "backend": hardware.backend.name,
        "family": hardware.family,
        "name": hardware.name,
        "simulated": hardware.simulated,
        "shared": hardware.shared,
        "device_bytes": hardware.device_bytes,
        "pool_bytes": hardware.pool_bytes,
        "pool_basis": hardware.pool_basis,
        "available_bytes": hardware.available_bytes,
    }


def _whole(plan: Plan) -> dict[str, Any]:
    """What is true of a cluster's model, where the plan's own figures are one node's."""
    if not (plan.model and (cluster := plan.cluster) and (shape := cluster.model_spec)):
        return {}
    return {
        "weights_bytes": shape.weights_bytes,
        "cache_bytes": shape.cache_bytes(plan.model.context, plan.settings.batch.prefill_step),
        "max_context": cluster.max_context,
        "max_context_parallel": cluster.max_context_parallel,
    }


def _node(node: NodePlan, cluster: ClusterPlan) -> dict[str, Any]:
    plan, shape = node.plan, node.plan.model.fit.model_spec if node.plan.model else None
    return {
        "rank": node.rank,
        "address": plan.settings.cluster.nodes[node.rank]["address"],
        "profile": node.profile,
        "hardware": _hardware(plan.hardware),
        "budget": asdict(plan.budget),
        "layers": list(shape.layers) if shape and shape.segments else None,
        "files": sorted(shape.files) if shape and shape.segments else None,
        "limits_context": node.rank == cluster.limiting,
        "model": _model(plan.model) if plan.model else None,
        **_engine(plan),
    }


def _engine(plan: Plan) -> dict[str, Any]:
    return {
        "settings": {key: _setting(plan.merged, key) for key in DECLARATIONS},
        "environment": {name: _origin(origin) for name, origin in plan.environment.items()},
        "ledger": [asdict(line) for line in plan.model.ledger] if plan.model else [],
    }


def _member(member: ModelEntry) -> dict[str, Any]:
    assert member.plan.model
    return {
        **_model(member.plan.model),
        "default": member.default,
        "pinned": member.pinned,
        "idle_timeout": member.idle_timeout,
        "share_bytes": member.plan.budget.bytes,
        **_engine(member.plan),
        "warnings": list(member.plan.warnings),
    }


def _sharing(lineup: MultiModelPlan) -> dict[str, Any]:
    return {
        "ledger": [asdict(line) for line in lineup.ledger],
        "room_bytes": lineup.room_bytes,
        "together": list(map(list, lineup.together)),
        "left_out": {each.name: each.fault for each in lineup.left_out},
        "fits": lineup.shortfall is None,
        "shortfall": lineup.shortfall,
    }


def _origin(origin: Origin, secret: bool = False) -> dict[str, Any]:
    value = list(origin.value) if isinstance(origin.value, tuple) else origin.value
    return {
        "value": MASK if secret and value else value,
        "layer": origin.layer,
        "where": origin.where,
    }


def _setting(merged: ResolvedSettings, key: str) -> dict[str, Any]:
    secret = DECLARATIONS[key].option.secret
    winner, *losers = merged.history[key]
    overrides = [_origin(loser, secret) for loser in losers]
    if key in BUDGET_KEYS and winner.value is not None:
        (rival,) = set(BUDGET_KEYS) - {key}
        beaten = [origin for origin in merged.history[rival] if origin.value is not None]
        overrides += [_origin(origin) | {"key": rival} for origin in beaten]
    return _origin(winner, secret) | {"overrides": overrides}


def _model(model: ModelPlan) -> dict[str, Any]:
    fit, shape, batch = model.fit, model.fit.model_spec, model.fit.settings.batch
    return {
        "name": shape.name,
        "type": shape.model_type,
        "dtype": shape.dtype,
        "quantization": shape.quantization,
        "weights_bytes": shape.weights_bytes,
        "context": model.context,
        "cache_bytes": shape.cache_bytes(model.context, batch.prefill_step),
        "max_context": fit.longest_context(),
        "max_context_parallel": fit.longest_context(batch.parallel),
        "batches": shape.batches,
        "slow_paths": _slow_paths(shape, fit.settings.fast.paged_attention),
        "rough": shape.unsupported_reason is not None,
        "fits": model.shortfall is None,
        "shortfall": model.shortfall,
        "servable": model.problem is None,
        "problem": model.problem,
    }


def _slow_paths(model_spec: ModelSpec, paged_attention: bool | None) -> list[dict[str, Any]]:
    """List the slow paths that apply here. `paged_attention` is None where no kernels exist."""
    return [
        {"lacks": path.lacks, "layers": path.num_layers, "reason": path.reason}
        for path in model_spec.slow_paths
        if not (path.lacks == "kernel" and paged_attention is None)
        and not (path.avoided_by_kernel and paged_attention)
    ]
