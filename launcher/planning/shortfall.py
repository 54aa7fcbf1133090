"""Explain why a plan does not fit."""

from dataclasses import replace

from launcher.planning.budget import Budget
from launcher.planning.derive import user_cache_bytes
from launcher.planning.ledger import fixed_bytes
from launcher.planning.memory_estimate import MemoryEstimate
from launcher.settings.merge import ResolvedSettings
from launcher.settings.sizes import format_size


def find_excess(estimate: MemoryEstimate, resolved: ResolvedSettings, context: int) -> str | None:
    """Return an error message if `context` exceeds a limit that more memory would not lift."""
    if context > estimate.model_spec.context_limit:
        limit = estimate.model_spec.context_limit
        return f"{context} tokens is more than the model's {limit}. Use fewer."
    if resolved.set_by_user("kv.max_context") and context > estimate.context_limit:
        return f"{context} tokens is more than {resolved.name('kv.max_context')}. Use fewer."
    return None


def missing_bytes(estimate: MemoryEstimate, resolved: ResolvedSettings, context: int) -> int:
    """Return how much the budget lacks for one request of `context` tokens.

    The result is negative if the budget has memory to spare.
    """
    is_user_step = resolved.set_by_user("batch.prefill_step")
    step = estimate.settings.batch.prefill_step if is_user_step else estimate.min_chunk
    # The caches shrink for a long request, but the user's limits must fit beside a short one.
    short_context = min(max(step, estimate.short_context), estimate.context_limit)
    spare_with_caches = estimate.spare_bytes(short_context, step) - user_cache_bytes(resolved)
    return -min(estimate.spare_bytes(context), spare_with_caches)


def find_shortfall(
    estimate: MemoryEstimate,
    resolved: ResolvedSettings,
    budget: Budget,
    context: int,
    media_bytes: int,
) -> str | None:
    """Return an error message if one request does not fit beside the limits that the user set."""
    missing = media_bytes + missing_bytes(estimate, resolved, context)
    if missing > 0:
        cause = _describe_sum(
            estimate, budget, context, missing, user_cache_bytes(resolved), media_bytes
        )
    elif not estimate.within_kv_budget(context):
        cache_bytes = estimate.model_spec.cache_bytes(context, estimate.min_chunk)
        cause = (
            f"its cache takes {format_size(cache_bytes)}, more than {resolved.name('kv.budget')}."
        )
    else:
        return None
    name = estimate.model_spec.name
    return f"{name} does not fit with one request of {context:,} tokens: {cause}"


def find_shortfall_now(estimate: MemoryEstimate) -> str | None:
    """Return an error message if the weights and a short request exceed what is available now."""
    available = estimate.hardware.available_bytes
    reserve = estimate.settings.memory.host_reserve
    if available is None:
        return None
    missing = -replace(estimate, budget_bytes=available - reserve).spare_bytes(
        estimate.short_context
    )
    if missing <= 0:
        return None
    pressure = estimate.hardware.pressure
    when = f"while memory pressure is at '{pressure}'" if pressure else "right now"
    return (
        f"{estimate.model_spec.name} does not fit {when}: it needs "
        f"{format_size(available - reserve + missing)}, but {format_size(available)} is available "
        f"and memory.host_reserve keeps {format_size(reserve)} of that. Close other programs "
        "(`launch doctor` lists the large ones), or lower --host-reserve."
    )


def crowding_warnings(estimate: MemoryEstimate) -> list[str]:
    """Warn if macOS will have to compress or swap other programs to load the model.

    This is not an error, since the kernel does make the room.
    """
    hardware = estimate.hardware
    needed_bytes = estimate.weights_bytes + estimate.overhead_bytes
    unused_bytes = (hardware.available_bytes or 0) - hardware.compressible_bytes
    if not hardware.compressible_bytes or needed_bytes <= unused_bytes:
        return []
    return [
        f"{estimate.model_spec.name} needs {format_size(needed_bytes)} and "
        f"{format_size(unused_bytes)} is unused, so macOS will compress or swap other programs. "
        "Close some if the machine gets slow."
    ]


def _describe_sum(
    estimate: MemoryEstimate,
    budget: Budget,
    context: int,
    missing: int,
    cache_limits_bytes: int,
    media_bytes: int,
) -> str:
    """Write out the sum that exceeds the budget. "For the request" is all that is not named."""
    terms = {
        "weights": fixed_bytes(estimate, context, "weights"),
        "overhead": fixed_bytes(estimate, context, "overhead"),
        "cache limits that you set": cache_limits_bytes,
        "media": media_bytes,
    }
    terms["for the request"] = budget.bytes + missing - sum(terms.values())
    total = " + ".join(f"{format_size(size)} {name}" for name, size in terms.items() if size > 0)
    return (
        f"{total} = {format_size(budget.bytes + missing)}, which is {format_size(missing)} more "
        f"than the budget of {budget}."
    )
