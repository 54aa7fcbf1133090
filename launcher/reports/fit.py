"""Models against machines: the document of `launch fit --json`."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from launcher.errors import LaunchError, SettingsError
from launcher.memory.model_spec import ModelSpec
from launcher.planner import Planner
from launcher.settings.layers import parse_layer
from launcher.settings.profiles import Profile, load_profile, shipped_profiles

SCHEMA = 1
_SIZERS_AT_ONCE = 4  # each is a process that has imported MLX


def survey(
    planner: Planner, models: Sequence[str], bits: Sequence[int], profile_names: Sequence[str]
) -> dict[str, Any]:
    """Plan each model on each profile's machine, as `explain --simulate` would."""
    if planner.hardware.mlx_problem:
        raise LaunchError(planner.hardware.mlx_problem)
    profiles = [load_profile(name) for name in dict.fromkeys(profile_names)] or _shipped()
    machines = [_machine(_on(planner, profile)) for profile in profiles]
    widths: Sequence[int | None] = list(dict.fromkeys(bits)) or [None]
    variants = [
        planner.quantized(each).with_layer(parse_layer("cli", [("model.name", name, "MODEL")]))
        for name in dict.fromkeys(models)
        for each in widths
    ]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _SIZERS_AT_ONCE)) as pool:
        described = list(pool.map(lambda variant: _model(variant, profiles), variants))
    return {"schema": SCHEMA, "machines": machines, "models": described}


def _shipped() -> list[Profile]:
    def order(profile: Profile) -> tuple[str, int]:
        return profile.hardware.family or "", profile.hardware.memory or 0

    return sorted((each for each in shipped_profiles().values() if each.hardware.memory), key=order)


def _on(planner: Planner, profile: Profile) -> Planner:
    return replace(planner, profile=profile).simulated()


def _machine(planner: Planner) -> dict[str, Any]:
    try:
        plan = replace(planner, sizer=None).plan()
        plans = [node.plan for node in plan.cluster.nodes] if plan.cluster else [plan]
        budget_bytes = sum(each.budget.bytes for each in plans)
    except SettingsError:  # its cells say why
        budget_bytes = None
    return {
        "profile": planner.profile.name,
        "name": planner.hardware.name,
        "pool_bytes": planner.hardware.pool_bytes,
        "budget_bytes": budget_bytes,
    }


def _model(planner: Planner, profiles: Sequence[Profile]) -> dict[str, Any]:
    shapes: list[ModelSpec] = []
    errors: list[SettingsError] = []
    cells = []
    for profile in profiles:
        cell = {"profile": profile.name, "fits": False, "max_context": 0, "problem": None}
        try:
            plan = _on(planner, profile).plan(advice=False)
        except SettingsError as error:
            if any(problem.key.startswith("model.") for problem in error.problems):
                raise
            errors.append(error)
            cells.append(cell | {"problem": f"{profile.name}: {error}"})
            continue
        shapes.append(shape := (plan.cluster and plan.cluster.model_spec) or plan.fit.model_spec)
        if shape.unsupported_reason:
            cell["problem"] = f"Cannot be served: {shape.unsupported_reason}"
        elif plan.model and plan.model.problem:
            cell["problem"] = f"{profile.name}: {plan.model.problem}"
        elif plan.model and not plan.model.shortfall:
            cell |= {"fits": True, "max_context": plan.fit.longest_context()}
        cells.append(cell)
    if not shapes:
        raise errors[0]
    shape = min(shapes, key=lambda each: each.weights_bytes)  # a CPU may widen it to float32
    return {
        "name": shape.name,
        "type": shape.model_type,
        "dtype": shape.dtype,
        "quantization": shape.quantization,
        "weights_bytes": shape.weights_bytes,
        "context_limit": shape.context_limit,
        "servable": not shape.unsupported_reason,
        "machines": cells,
    }
