"""The Plan as JSON: what `launch explain --json` prints and `GET /v1/plan` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from launcher.hardware.chips import chip_of
from launcher.hardware.machine import Hardware
from launcher.memory.model_spec import ModelSpec, SlowPath
from launcher.memory.pooling_spec import PoolingSpec
from launcher.planning.cluster.plan import serving_problem
from launcher.planning.multi_model.aliases import DEFAULT_ALIASES, default_for
from launcher.planning.plan import (
    ClusterPlan,
    ModelEntry,
    ModelPlan,
    MultiModelPlan,
    NodePlan,
    Plan,
)
from launcher.planning.speed import estimate_speed
from launcher.settings.declarations import BUDGET_KEYS, DECLARATIONS, MASK
from launcher.settings.layers import Origin
from launcher.settings.merge import ResolvedSettings
from launcher.settings.schema import FastPathSettings

SCHEMA = 1


def explain(plan: Plan) -> dict[str, Any]:
    """Describe a plan in plain data. Sizes are integer bytes, and secrets are masked."""
    multi_model = plan.multi_model
    cluster = plan.cluster
    return {
        "schema": SCHEMA,
        "profile": plan.profile,
        "hardware": _hardware(plan.hardware),
        "budget": asdict(plan.budget),
        **_engine(plan),
        "model": _model(plan.model) | _cluster_totals(plan) if plan.model else None,
        "models": {entry.name: _member(entry, multi_model) for entry in multi_model.members}
        if multi_model
        else {},
        "sharing": _sharing(multi_model) if multi_model else None,
        "nodes": [_node(node, cluster) for node in cluster.nodes] if cluster else [],
        "warnings": list(plan.warnings),
    }


def with_readings(
    document: dict[str, Any],
    settings: Mapping[str, object],
    environment: Mapping[str, str],
    measured: Mapping[str, int],
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    """Return a document, or an entry of its `models`, updated with a running engine's values."""

    def read_back(table: dict[str, Any], values: Mapping[str, object]) -> dict[str, Any]:
        return {key: row | {"value": values.get(key, row["value"])} for key, row in table.items()}

    return document | {
        "settings": read_back(document["settings"], settings),
        "environment": read_back(document["environment"], environment),
        "ledger": with_measurements(document["ledger"], measured),
        "warnings": [*document["warnings"], *warnings],
    }


def with_measurements(
    ledger: list[dict[str, Any]], measured: Mapping[str, int]
) -> list[dict[str, Any]]:
    """Return the ledger with `measured_bytes` added to each line that was measured."""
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
        "bandwidth_gb_per_s": (chip := chip_of(hardware)) and chip.gb_per_s,
        "shared": hardware.shared,
        "device_bytes": hardware.device_bytes,
        "pool_bytes": hardware.pool_bytes,
        "pool_basis": hardware.pool_basis,
        "available_bytes": hardware.available_bytes,
    }


def _cluster_totals(plan: Plan) -> dict[str, Any]:
    """Return the figures of a cluster's whole model, to replace those of this node's part."""
    cluster = plan.cluster
    if not (plan.model and cluster and cluster.model_spec):
        return {}
    model_spec = cluster.model_spec
    problem = serving_problem(plan)
    return {
        "weights_bytes": model_spec.weights_bytes,
        "cache_bytes": model_spec.cache_bytes(plan.model.context, plan.settings.batch.prefill_step),
        "max_context": cluster.max_context,
        "max_context_parallel": cluster.max_context_parallel,
        "servable": problem is None,
        "problem": problem,
    }


def _node(node: NodePlan, cluster: ClusterPlan) -> dict[str, Any]:
    plan = node.plan
    model_spec = plan.model.fit.model_spec if plan.model else None
    return {
        "rank": node.rank,
        "address": plan.settings.cluster.nodes[node.rank]["address"],
        "profile": node.profile,
        "hardware": _hardware(plan.hardware),
        "budget": asdict(plan.budget),
        "layers": list(model_spec.layers) if model_spec and model_spec.segments else None,
        "files": sorted(model_spec.files) if model_spec and model_spec.segments else None,
        "limits_context": node.rank == cluster.limiting,
        "model": _model(plan.model) if plan.model else None,
        **_engine(plan),
    }


def _engine(plan: Plan) -> dict[str, Any]:
    """Describe what each engine has for itself: settings, MLX variables, a ledger and a speed."""
    speed = estimate_speed(plan.fit) if plan.model else None
    return {
        "speed": speed and asdict(speed),
        "settings": {key: _setting(plan.merged, key) for key in DECLARATIONS},
        "environment": {name: _origin(origin) for name, origin in plan.environment.items()},
        "ledger": [asdict(line) for line in plan.model.ledger] if plan.model else [],
    }


def _member(member: ModelEntry, multi_model: MultiModelPlan) -> dict[str, Any]:
    serves_agents = member is default_for((*multi_model.members, *multi_model.left_out), "generate")
    assert member.plan.model
    return {
        **_model(member.plan.model),
        "default": member.default,
        "pinned": member.pinned,
        "idle_timeout": member.plan.settings.model.idle_timeout,
        "aliases": [*member.aliases, *(DEFAULT_ALIASES if serves_agents else ())],
        "share_bytes": member.plan.budget.bytes,
        "max_loan_bytes": member.max_loan_bytes,
        **_engine(member.plan),
        "warnings": list(member.plan.warnings),
    }


def _sharing(multi_model: MultiModelPlan) -> dict[str, Any]:
    return {
        "ledger": [asdict(line) for line in multi_model.ledger],
        "room_bytes": multi_model.shareable_bytes,
        "together": list(map(list, multi_model.together)),
        "left_out": {entry.name: entry.fault for entry in multi_model.left_out},
        "fits": multi_model.shortfall is None,
        "shortfall": multi_model.shortfall,
    }


def _origin(origin: Origin, secret: bool = False) -> dict[str, Any]:
    value = list(origin.value) if isinstance(origin.value, tuple) else origin.value
    return {
        "value": MASK if secret and value else value,
        "layer": origin.layer,
        "where": origin.where,
    }


def _setting(resolved: ResolvedSettings, key: str) -> dict[str, Any]:
    """Describe a setting's value, its origin, and the values that it overrides.

    The two ways to give the budget override each other, so each also lists the other's values.
    """
    secret = DECLARATIONS[key].option.secret
    winner, *losers = resolved.history[key]
    overrides = [_origin(loser, secret) for loser in losers]
    if key in BUDGET_KEYS and winner.value is not None:
        (rival,) = set(BUDGET_KEYS) - {key}
        beaten = [origin for origin in resolved.history[rival] if origin.value is not None]
        overrides += [_origin(origin) | {"key": rival} for origin in beaten]
    return _origin(winner, secret) | {"overrides": overrides}


def _model(model: ModelPlan) -> dict[str, Any]:
    estimate = model.fit
    model_spec = estimate.model_spec
    batch = estimate.settings.batch
    return {
        "name": model_spec.name,
        "type": model_spec.model_type,
        "task": model_spec.task,
        "pooling": _pooling(model_spec.pooling) if model_spec.pooling else None,
        "dtype": model_spec.dtype,
        "quantization": model_spec.quantization,
        "weights_bytes": model_spec.weights_bytes,
        "context": model.context,
        "cache_bytes": model_spec.cache_bytes(model.context, batch.prefill_step),
        "max_context": estimate.longest_context(),
        "max_context_parallel": estimate.longest_context(batch.parallel),
        "batches": model_spec.batches,
        "slow_paths": _slow_paths(model_spec, estimate.settings.fast),
        "rough": model_spec.unsupported_reason is not None,
        "fits": model.shortfall is None,
        "shortfall": model.shortfall,
        "servable": model.problem is None,
        "problem": model.problem,
    }


def _pooling(pooling_spec: PoolingSpec) -> dict[str, Any]:
    return {
        "dimensions": pooling_spec.dimensions,
        "steps": pooling_spec.steps,
        "prompts": dict(pooling_spec.prompts),
        "default_prompt": pooling_spec.default_prompt,
    }


def _slow_paths(model_spec: ModelSpec, fast: FastPathSettings) -> list[dict[str, Any]]:
    """List the slow paths that apply here. A rough estimate knows of none."""
    if model_spec.unsupported_reason:
        return []
    paged_attention = fast.paged_attention  # None on a platform without CUDA's kernels
    paths = list(model_spec.slow_paths)
    if fast.cpu_kernels:
        # A recurrent layer has a spec for each part of its state.
        declined = {cache.cpu_declined: cache.layers for cache in model_spec.caches}
        paths = [path for path in paths if path.lacks != "batched attention"]
        paths += [SlowPath("CPU kernel", why, count) for why, count in declined.items() if why]
    return [
        {"lacks": path.lacks, "layers": path.num_layers, "reason": path.reason}
        for path in paths
        if not (path.lacks in ("kernel", "replayed step") and paged_attention is None)
        and not (path.avoided_by_kernel and paged_attention)
    ]
