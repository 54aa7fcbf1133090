"""`launch fit`: report which models fit on which machines, as the document that --json prints."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from launcher.errors import LaunchError, SettingsError
from launcher.memory.model_spec import ModelSpec
from launcher.planner import Planner
from launcher.planning.cluster.plan import serving_problem
from launcher.settings.layers import parse_layer
from launcher.settings.profiles import Profile, load_profile, shipped_profiles

SCHEMA = 1
_SIZERS_AT_ONCE = 4  # each is a process that has imported MLX


def fit_report(
    planner: Planner, models: Sequence[str], bits: Sequence[int], profile_names: Sequence[str]
) -> dict[str, Any]:
    """Plan each model on each profile's machine, as `explain --simulate` would."""
    if planner.hardware.mlx_problem:
        raise LaunchError(planner.hardware.mlx_problem)
    profiles = [load_profile(name) for name in dict.fromkeys(profile_names)] or _shipped_machines()
    machines = [_describe_machine(_simulating(planner, profile)) for profile in profiles]
    widths: Sequence[int | None] = list(dict.fromkeys(bits)) or [None]
    variants = [
        planner.quantized(width).with_layer(parse_layer("cli", [("model.name", name, "MODEL")]))
        for name in dict.fromkeys(models)
        for width in widths
    ]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _SIZERS_AT_ONCE)) as pool:
        described = list(pool.map(lambda variant: _describe_model(variant, profiles), variants))
    return {"schema": SCHEMA, "machines": machines, "models": described}


def _shipped_machines() -> list[Profile]:
    """Return the shipped profiles that declare a memory size, by family and then by size."""

    def order(profile: Profile) -> tuple[str, int]:
        return profile.hardware.family or "", profile.hardware.memory or 0

    profiles = [profile for profile in shipped_profiles().values() if profile.hardware.memory]
    return sorted(profiles, key=order)


def _simulating(planner: Planner, profile: Profile) -> Planner:
    return replace(planner, profile=profile).simulated()


def _describe_machine(planner: Planner) -> dict[str, Any]:
    try:
        plan = replace(planner, sizer=None).plan()
        plans = [node.plan for node in plan.cluster.nodes] if plan.cluster else [plan]
        budget_bytes = sum(node_plan.budget.bytes for node_plan in plans)
    except SettingsError:  # the machine's cell for each model reports the error
        budget_bytes = None
    return {
        "profile": planner.profile.name,
        "name": planner.hardware.name,
        "pool_bytes": planner.hardware.pool_bytes,
        "budget_bytes": budget_bytes,
    }


def _describe_model(planner: Planner, profiles: Sequence[Profile]) -> dict[str, Any]:
    """Plan one model on every profile. Return its row of the table, with a cell for each."""
    model_specs: list[ModelSpec] = []
    errors: list[SettingsError] = []
    cells = []
    for profile in profiles:
        cell = {"profile": profile.name, "fits": False, "max_context": 0, "problem": None}
        try:
            plan = _simulating(planner, profile).plan(advice=False)
        except SettingsError as error:
            if any(problem.key.startswith("model.") for problem in error.problems):
                raise
            errors.append(error)
            cells.append(cell | {"problem": f"{profile.name}: {error}"})
            continue
        model_spec = (plan.cluster and plan.cluster.model_spec) or plan.fit.model_spec
        model_specs.append(model_spec)
        if model_spec.unsupported_reason:
            cell["problem"] = f"Cannot be served: {model_spec.unsupported_reason}"
        elif problem := serving_problem(plan):
            cell["problem"] = f"{profile.name}: {problem}"
        elif plan.model and not plan.model.shortfall:
            max_context = plan.cluster.max_context if plan.cluster else plan.fit.longest_context()
            cell |= {"fits": True, "max_context": max_context}
        cells.append(cell)
    if not model_specs:
        raise errors[0]
    # A CPU's plan may widen the model to float32, so the smallest spec is the one reported.
    model_spec = min(model_specs, key=lambda spec: spec.weights_bytes)
    return {
        "name": model_spec.name,
        "type": model_spec.model_type,
        "dtype": model_spec.dtype,
        "quantization": model_spec.quantization,
        "weights_bytes": model_spec.weights_bytes,
        "context_limit": model_spec.context_limit,
        "servable": not model_spec.unsupported_reason,
        "machines": cells,
    }
