"""The values that a search may try, and the ledger's verdict on each."""

from collections.abc import Mapping
from typing import Any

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

# With one, a short prompt waits until a long one is read, which a workload may never show.
_LEAST_PROMPTS = 2


def axes(plan: Plan, workload: Workload) -> dict[str, list[Any]]:
    """The likeliest gains first, and reloads of the model last. None lets planning choose."""
    clients = workload.clients
    rows = sorted({clients, *(2**n for n in range(clients.bit_length()))}, reverse=True)
    tokens = sum(ask.prompt_tokens for ask in workload.asks())
    steps = [step for step in (4096, 2048, 1024, 512, 256, 128) if step < max(2 * tokens, 129)]
    table: dict[str, list[Any]] = {
        "batch.parallel": rows,
        "batch.max_prefill": sorted({max(each, _LEAST_PROMPTS) for each in rows}, reverse=True),
        "batch.prefill_step": steps,
        "allocator.cache_limit": [None, plan.budget.bytes // 8 // MIB * MIB, 0],
        "allocator.clear_interval": [0, 256],
        "prompt_cache.enabled": [True, False],
        "batch.mixed_prefill_step": steps,
        "cuda.graphs": [False, True],
        "mlx.max_ops_per_buffer": [None, 25, 400],
        "mlx.max_mb_per_buffer": [None, 100, 2000],
    }
    if plan.hardware.family == "gb10":
        del table["cuda.graphs"]  # they are reported to give wrong results there
    fixed, backend = user_overrides(plan.merged), plan.hardware.backend.name
    return {
        key: values
        for key, values in table.items()
        if key not in fixed and backend in (DECLARATIONS[key].option.backends or [backend])
    }


def first_guess(plan: Plan, workload: Workload) -> Values:
    """This machine's shipped values, with room for every client: one step out of a poor profile."""
    shipped = merge(each.layer for each in own_profile(plan.hardware).chain)
    searched = axes(plan, workload)
    values = {key: shipped[key].value for key in searched if not key.startswith("mlx.")}
    values |= {k: searched[k][0] for k in ("batch.parallel", "batch.max_prefill") if k in searched}
    chosen = {
        key: next((o.value for o in plan.merged.history[key] if o.layer != "derived"), None)
        for key in values
    }
    return {key: value for key, value in values.items() if value != chosen[key]}


def plan_with(planner: Planner, values: Mapping[str, Any], where: str) -> Plan:
    entries = [(key, "auto" if value is None else value, where) for key, value in values.items()]
    return planner.with_layer(parse_layer("cli", entries)).plan(advice=False)


def vetted(planner: Planner, values: Values, workload: Workload) -> Plan | str:
    """The plan with these values, or why it is not worth a trial."""
    try:
        plan = plan_with(planner, values, "launch tune")
    except SettingsError as error:
        return str(error)
    if (plan.model and plan.model.shortfall) or not plan.fit.holds(workload.context):
        return "the ledger rules it out"
    if plan.settings.cuda.graphs is False and values.get("mlx.max_mb_per_buffer"):
        return "it has no effect without CUDA graphs"
    return plan


def effective(plan: Plan) -> str:
    """Equal for plans that would run alike."""
    return repr(plan.settings)


def describe(values: Mapping[str, Any]) -> str:
    shown = [f"{k}={'auto' if v is None else DECLARATIONS[k].show(v)}" for k, v in values.items()]
    return " ".join(shown) or "the starting profile"
