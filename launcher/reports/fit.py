"""`launch fit`: report which models fit on which machines, as the document that --json prints."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

from launcher.errors import LaunchError, SettingsError
from launcher.hardware.chips import chip_of, family_of
from launcher.memory.model_spec import ModelSpec
from launcher.planner import Planner
from launcher.planning.cluster.plan import serving_problem
from launcher.planning.speed import estimate_speed
from launcher.settings.layers import parse_layer
from launcher.settings.profiles import Profile, load_profile, shipped_profiles

SCHEMA = 1
_SIZERS_AT_ONCE = 4  # each is a process that has imported MLX


def fit_report(
    planner: Planner,
    models: Sequence[str],
    bits: Sequence[int],
    profile_names: Sequence[str],
    chip: float | str | None = None,
) -> dict[str, Any]:
    """Plan each model on each profile's machine, as `explain --simulate` would.

    Without `profile_names`, that is every shipped profile, and the planner's own machine too. The
    name of a `chip` narrows those to the machines that can have it.
    """
    if planner.hardware.mlx_problem:
        raise LaunchError(planner.hardware.mlx_problem)
    profiles = [load_profile(name) for name in dict.fromkeys(profile_names)] or _shipped_machines()
    machines = [replace(planner, profile=profile).simulated() for profile in profiles]
    if not profile_names:
        family = family_of(chip) if isinstance(chip, str) else None
        machines = [
            machine for machine in (planner, *machines) if family in (None, machine.hardware.family)
        ]
    machines = [machine.with_chip(chip) for machine in machines]
    widths: Sequence[int | None] = list(dict.fromkeys(bits)) or [None]
    variants = [
        planner.quantized(width).with_layer(parse_layer("cli", [("model.name", name, "MODEL")]))
        for name in dict.fromkeys(models)
        for width in widths
    ]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _SIZERS_AT_ONCE)) as pool:
        described = list(pool.map(lambda variant: _describe_model(variant, machines), variants))
    here, others = _set_apart_here(machines, list(map(describe_machine, machines)))
    return {"schema": SCHEMA, "here": here, "machines": others, "models": described}


def describe_machine(planner: Planner) -> dict[str, Any]:
    try:
        plan = replace(planner, sizer=None).plan()
        plans = [node.plan for node in plan.cluster.nodes] if plan.cluster else [plan]
        budget_bytes = sum(node_plan.budget.bytes for node_plan in plans)
    except SettingsError:  # the machine's cell for each model reports the error
        budget_bytes = None
    chip = chip_of(planner.hardware)
    return {
        "profile": planner.profile.name,
        "name": planner.hardware.name,
        "backend": planner.hardware.backend.name,
        "simulated": planner.hardware.simulated,
        "chip": chip and (chip.name or f"{chip.gb_per_s:,g} GB/s"),
        "pool_bytes": planner.hardware.pool_bytes,
        "budget_bytes": budget_bytes,
    }


def plan_cell(planner: Planner) -> tuple[dict[str, Any], ModelSpec | SettingsError]:
    """Plan one model on one machine. Return its cell, and its spec or the error in the settings."""
    name = planner.profile.name
    cell = {"profile": name, "fits": False, "max_context": 0, "speed": None, "problem": None}
    cell["max_image_pixels"] = None
    try:
        plan = planner.plan(advice=False)
    except SettingsError as error:
        if any(problem.key.startswith("model.") for problem in error.problems):
            raise
        return cell | {"problem": f"{name}: {error}"}, error
    model_spec = (plan.cluster and plan.cluster.model_spec) or plan.fit.model_spec
    if model_spec.unsupported_reason:
        cell["problem"] = f"Cannot be served: {model_spec.unsupported_reason}"
    elif problem := serving_problem(plan):
        cell["problem"] = f"{name}: {problem}"
    elif plan.model and not plan.model.shortfall:
        max_context = plan.cluster.max_context if plan.cluster else plan.fit.longest_context()
        speed = estimate_speed(plan.fit)
        cell |= {"fits": True, "max_context": max_context, "speed": speed and asdict(speed)}
        if model_spec.vision or model_spec.vision_off_reason:
            cell["max_image_pixels"] = model_spec.vision.max_pixels if model_spec.vision else 0
    return cell, model_spec


def _shipped_machines() -> list[Profile]:
    """Return the shipped profiles that declare a memory size, by family and then by size."""

    def order(profile: Profile) -> tuple[str, int]:
        return profile.hardware.family or "", profile.hardware.memory or 0

    profiles = [profile for profile in shipped_profiles().values() if profile.hardware.memory]
    return sorted(profiles, key=order)


def _set_apart_here(
    machines: Sequence[Planner], rows: list[dict[str, Any]]
) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
    """Return the row of the real machine, which comes first if at all, and the other rows."""
    return (None, rows) if machines[0].hardware.simulated else (rows[0], rows[1:])


def _describe_model(planner: Planner, machines: Sequence[Planner]) -> dict[str, Any]:
    """Plan one model on every machine. Return its column of the table, with a cell for each."""
    planned = [
        plan_cell(replace(machine, layers=planner.layers, sizer=planner.sizer))
        for machine in machines
    ]
    outcomes = [outcome for _, outcome in planned]
    model_specs = [outcome for outcome in outcomes if isinstance(outcome, ModelSpec)]
    if not model_specs and isinstance(outcomes[0], SettingsError):
        raise outcomes[0]
    here, cells = _set_apart_here(machines, [cell for cell, _ in planned])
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
        "here": here,
        "machines": cells,
    }
