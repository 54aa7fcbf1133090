"""Choose the values that a search may try, and rule out those that cannot run."""

from collections.abc import Mapping
from typing import Any

from launcher.engine.protocol.scheduler_output import MAX_CHECKED_TOKENS
from launcher.errors import SettingsError
from launcher.hardware.detect import own_profile
from launcher.planner import Planner
from launcher.planning.plan import Plan
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.layers import parse_layer
from launcher.settings.merge import merge
from launcher.settings.saving import user_overrides
from launcher.settings.sizes import MIB
from launcher.tuning.workloads import Workload

Values = dict[str, Any]

# With batch.max_prefill = 1, a short prompt waits for a long one's whole prefill. A workload may
# never reveal that cost, so the search does not go below 2.
_MIN_MAX_PREFILL = 2
_DRAFT_DEPTHS = [3, 5, 7, 2, 1]  # each is a limit, under which the engine adapts the depth


def axes(plan: Plan, workload: Workload) -> dict[str, list[Any]]:
    """Return the candidate values of each setting to search. None means "let planning choose".

    The settings likeliest to help come first. Those that need a model reload come last, except
    for the draft depth, which decides the speed of decoding. Settings that the user fixed, or that
    do nothing on this backend, are left out.
    """
    clients = workload.clients
    batch_sizes = sorted(
        {clients, *(2**power for power in range(clients.bit_length()))}, reverse=True
    )
    num_prompt_tokens = sum(request.prompt_tokens for request in workload.requests())
    prefill_steps = [
        step for step in (4096, 2048, 1024, 512, 256, 128) if step < max(2 * num_prompt_tokens, 129)
    ]
    fixed = user_overrides(plan.merged)
    num_seqs = min(clients, plan.settings.batch.parallel) if "batch.parallel" in fixed else clients
    max_depth = MAX_CHECKED_TOKENS // num_seqs - 1 if plan.model and plan.fit.drafter_bytes else 0
    candidates: dict[str, list[Any]] = {
        "model.draft_tokens": [depth for depth in _DRAFT_DEPTHS if depth <= max_depth],
        "batch.parallel": batch_sizes,
        "batch.max_prefill": sorted(
            {max(size, _MIN_MAX_PREFILL) for size in batch_sizes}, reverse=True
        ),
        "batch.prefill_step": prefill_steps,
        "allocator.cache_limit": [None, plan.budget.bytes // 8 // MIB * MIB, 0],
        "allocator.clear_interval": [0, 256],
        "prompt_cache.enabled": [True, False],
        "batch.mixed_prefill_step": prefill_steps,
        "cuda.graphs": [False, True],
        "mlx.max_ops_per_buffer": [None, 25, 400],
        "mlx.max_mb_per_buffer": [None, 100, 2000],
    }
    if not candidates["model.draft_tokens"]:
        del candidates["model.draft_tokens"]
    if plan.hardware.family == "gb10":
        del candidates["cuda.graphs"]  # they are reported to give wrong results there
    backend = plan.hardware.backend.name
    return {
        key: values
        for key, values in candidates.items()
        if key not in fixed and backend in (DECLARATIONS[key].option.backends or [backend])
    }


def first_guess(plan: Plan, workload: Workload) -> Values:
    """Return the first change to try: this machine's shipped values, with all clients in one batch.

    This gets out of a poor starting profile in a single step.
    """
    shipped = merge(profile.layer for profile in own_profile(plan.hardware).chain)
    searched = axes(plan, workload)
    values = {key: shipped[key].value for key in searched if not key.startswith("mlx.")}
    values |= {
        key: searched[key][0] for key in ("batch.parallel", "batch.max_prefill") if key in searched
    }
    return {key: value for key, value in values.items() if value != _given_value(plan, key)}


def changed_values(start: Plan, tuned: Plan, values: Values) -> Values:
    """Return `values` without those that the search has brought back to where they started."""
    return {
        key: value
        for key, value in values.items()
        if value != _given_value(start, key)
        or (value is not None and tuned.merged[key].value != start.merged[key].value)
    }


def _given_value(plan: Plan, key: str) -> Any:
    """Return a setting's value before planning derived another."""
    origins = plan.merged.history[key]
    return next((origin.value for origin in origins if origin.layer != "derived"), None)


def plan_with(planner: Planner, values: Mapping[str, Any], where: str) -> Plan:
    """Return the plan with `values` applied as flags. `where` is recorded as their origin."""
    entries = [(key, "auto" if value is None else value, where) for key, value in values.items()]
    return planner.with_layer(parse_layer("cli", entries)).plan(advice=False)


def vet(planner: Planner, values: Values, workload: Workload) -> Plan | str:
    """Return the plan with these values, or the reason why it is not worth a trial."""
    try:
        plan = plan_with(planner, values, "launch tune")
    except SettingsError as error:
        return str(error)
    if (plan.model and plan.model.shortfall) or not plan.fit.holds(workload.context):
        return "the ledger rules it out"
    if plan.settings.cuda.graphs is False and values.get("mlx.max_mb_per_buffer"):
        return "it has no effect without CUDA graphs"
    return plan


def settings_key(plan: Plan) -> str:
    """Return a key that is equal for plans with the same effective settings."""
    return repr(plan.settings)


def describe(values: Mapping[str, Any]) -> str:
    """Format candidate values as a run's label."""
    shown = [
        f"{key}={'auto' if value is None else DECLARATIONS[key].show(value)}"
        for key, value in values.items()
    ]
    return " ".join(shown) or "the starting profile"
