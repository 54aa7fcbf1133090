"""Saying why a plan does not fit."""

from dataclasses import replace

from launcher.planning.budget import Budget
from launcher.planning.derive import held_caches_bytes
from launcher.planning.ledger import fixed_bytes
from launcher.planning.memory_estimate import MemoryEstimate
from launcher.settings.merge import ResolvedSettings
from launcher.settings.sizes import format_size


def find_excess(fit: MemoryEstimate, merged: ResolvedSettings, context: int) -> str | None:
    """None unless `context` is past a limit that no amount of memory would lift."""
    if context > fit.model_spec.context_limit:
        return (
            f"{context} tokens is more than the model's {fit.model_spec.context_limit}. Use fewer."
        )
    if merged.set_by_user("kv.max_context") and context > fit.context_limit:
        return f"{context} tokens is more than {merged.name('kv.max_context')}. Use fewer."
    return None


def missing_bytes(fit: MemoryEstimate, merged: ResolvedSettings, context: int) -> int:
    """What the budget lacks for one request of `context` tokens; negative if it has more."""
    own_step = merged.set_by_user("batch.prefill_step")
    step = fit.settings.batch.prefill_step if own_step else fit.min_chunk
    # The caches give way to a long request, but must be able to fill beside a short one.
    short = min(max(step, fit.short_context), fit.context_limit)
    return -min(fit.spare_bytes(context), fit.spare_bytes(short, step) - held_caches_bytes(merged))


def find_shortfall(
    fit: MemoryEstimate, merged: ResolvedSettings, budget: Budget, context: int, media_bytes: int
) -> str | None:
    """None if one request of `context` tokens fits, beside all that the user fixed."""
    missing = media_bytes + missing_bytes(fit, merged, context)
    if missing > 0:
        cause = _arithmetic(fit, budget, context, missing, held_caches_bytes(merged), media_bytes)
    elif not fit.within_kv_budget(context):
        cache = fit.model_spec.cache_bytes(context, fit.min_chunk)
        cause = f"its cache takes {format_size(cache)}, more than {merged.name('kv.budget')}."
    else:
        return None
    return f"{fit.model_spec.name} does not fit with one request of {context:,} tokens: {cause}"


def find_shortfall_now(fit: MemoryEstimate) -> str | None:
    """None if the weights and one short request fit into what is available at this moment."""
    available, reserve = fit.hardware.available_bytes, fit.settings.memory.host_reserve
    if available is None:
        return None
    missing = -replace(fit, budget_bytes=available - reserve).spare_bytes(fit.short_context)
    if missing <= 0:
        return None
    pressure = fit.hardware.pressure
    when = f"while memory pressure is at '{pressure}'" if pressure else "right now"
    return (
        f"{fit.model_spec.name} does not fit {when}: it needs "
        f"{format_size(available - reserve + missing)}, but {format_size(available)} is available "
        f"and memory.host_reserve keeps {format_size(reserve)} of that. Close other programs "
        "(`launch doctor` lists the large ones), or lower --host-reserve."
    )


def crowding_warnings(fit: MemoryEstimate) -> list[str]:
    """On macOS a count of bytes only warns, since the kernel makes room by compressing."""
    hardware, needed = fit.hardware, fit.weights_bytes + fit.overhead_bytes
    unused = (hardware.available_bytes or 0) - hardware.compressible_bytes
    if not hardware.compressible_bytes or needed <= unused:
        return []
    return [
        f"{fit.model_spec.name} needs {format_size(needed)} and {format_size(unused)} is "
        "unused, so "
        "macOS will compress or swap other programs. Close some if the machine gets slow."
    ]


def _arithmetic(
    fit: MemoryEstimate, budget: Budget, context: int, missing: int, held: int, media_bytes: int
) -> str:
    terms = {
        "weights": fixed_bytes(fit, context, "weights"),
        "overhead": fixed_bytes(fit, context, "overhead"),
        "cache limits that you set": held,
        "media": media_bytes,
    }
    terms["for the request"] = budget.bytes + missing - sum(terms.values())
    total = " + ".join(f"{format_size(size)} {name}" for name, size in terms.items() if size > 0)
    return (
        f"{total} = {format_size(budget.bytes + missing)}, which is {format_size(missing)} more "
        f"than the budget of {budget}."
    )
