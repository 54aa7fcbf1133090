"""Saying why a plan does not fit, and the smallest changes that would make it."""

import math
from dataclasses import replace

from launcher.planning.budget import Budget
from launcher.planning.derive import held_caches, held_caches_bytes
from launcher.planning.fit import Fit, largest_chunk, longest
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.merge import Merged
from launcher.settings.sizes import GIB, MIB, format_size


def find_shortfall(
    fit: Fit, merged: Merged, budget: Budget, context: int, media_bytes: int
) -> str | None:
    """None if one request of `context` tokens fits, beside all that the user fixed."""
    held = held_caches_bytes(merged)
    own_step = merged.set_by_user("batch.prefill_step")
    step = fit.settings.batch.prefill_step if own_step else fit.min_chunk

    def spare(context: int, step: int = step, held: int = held) -> int:
        # The caches give way to a long request, but must be able to fill beside a short one.
        short = min(max(step, fit.short_context), fit.context_limit)
        return min(fit.spare_bytes(context), fit.spare_bytes(short, step) - held) - media_bytes

    if context > fit.shape.context_limit:
        return f"{context} tokens is more than the model's {fit.shape.context_limit}. Use fewer."
    if merged.set_by_user("kv.max_context") and context > fit.context_limit:
        return f"{context} tokens is more than {merged.name('kv.max_context')}. Use fewer."
    missing = -spare(context)
    if missing <= 0 and fit.within_kv_budget(context):
        return None
    cache = fit.shape.cache_bytes(context, fit.min_chunk)
    also = (
        [] if fit.within_kv_budget(context) else [f"--kv-cache-budget {math.ceil(cache / MIB)}MiB"]
    )
    if missing <= 0:
        cause = f"its cache takes {format_size(cache)}, more than {merged.name('kv.budget')}."
        changes = also
    else:
        cause = _arithmetic(fit, budget, missing, held, media_bytes)
        changes = _larger_budgets(fit, _with_its_queue(fit, merged, budget.bytes + missing))
        if held and (left := spare(context, held=0)) >= 0:
            each = left // len(held_caches(merged)) // MIB
            changes.append(
                " ".join(f"{DECLARATIONS[k].flag} {each}MiB" for k in held_caches(merged))
            )
        if own_step and spare(context, fit.min_chunk) >= 0:
            chunk = largest_chunk(step, fit.min_chunk, lambda chunk: spare(context, chunk) >= 0)
            changes.append(f"--prefill-step-size {chunk}")
        if fit.draft and missing <= fit.draft.shape.weights_bytes:
            changes.append("--draft-model none")
        changes = [" ".join([change, *also]) for change in changes]
    fitting = longest(context, lambda length: spare(length) >= 0 and fit.within_kv_budget(length))
    if fitting >= 16:
        changes.append(f"--max-context {fitting}")
    verdict = f"{fit.shape.name} does not fit with one request of {context:,} tokens: {cause}"
    if not changes:
        return f"{verdict}\nThe pool is too small. Use a smaller model, or one with fewer bits."
    return "\n  ".join([f"{verdict}\nAny one of these would fit:", *changes])


def find_shortfall_now(fit: Fit) -> str | None:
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
        f"{fit.shape.name} does not fit {when}: it needs "
        f"{format_size(available - reserve + missing)}, but {format_size(available)} is available "
        f"and memory.host_reserve keeps {format_size(reserve)} of that. Close other programs "
        "(`launch doctor` lists the large ones), or lower --host-reserve."
    )


def crowding_warnings(fit: Fit) -> list[str]:
    """On macOS a count of bytes only warns, since the kernel makes room by compressing."""
    hardware, needed = fit.hardware, fit.weights_bytes + fit.overhead_bytes
    unused = (hardware.available_bytes or 0) - hardware.compressible_bytes
    if not hardware.compressible_bytes or needed <= unused:
        return []
    return [
        f"{fit.shape.name} needs {format_size(needed)} and {format_size(unused)} is unused, so "
        "macOS will compress or swap other programs. Close some if the machine gets slow."
    ]


def _arithmetic(fit: Fit, budget: Budget, missing: int, held: int, media_bytes: int) -> str:
    terms = {
        "weights": fit.weights_bytes,
        "overhead": fit.overhead_bytes + fit.graph_bytes,
        "cache limits that you set": held,
        "media": media_bytes,
    }
    terms["for the request"] = budget.bytes + missing - sum(terms.values())
    total = " + ".join(f"{format_size(size)} {name}" for name, size in terms.items() if size > 0)
    return (
        f"{total} = {format_size(budget.bytes + missing)}, which is {format_size(missing)} more "
        f"than the budget of {budget}."
    )


def _with_its_queue(fit: Fit, merged: Merged, needed_bytes: int) -> int:
    """A larger budget gets a larger request queue, and must hold that too."""
    if merged.set_by_user("server.queue_memory") or not fit.hardware.shared:
        return needed_bytes
    total, others = needed_bytes, needed_bytes - fit.default_queue_memory
    while (wanted := others + replace(fit, budget_bytes=total).default_queue_memory) > total:
        total = wanted
    return total


def _larger_budgets(fit: Fit, needed_bytes: int) -> list[str]:
    pool = fit.hardware.pool_bytes
    fraction = math.ceil((needed_bytes + 1) / pool * 100) / 100
    gib = math.ceil(needed_bytes / GIB * 100) / 100
    return [
        *([f"--gpu-memory-utilization {fraction:.2f}"] if fraction <= 1 else []),
        *([f"--gpu-memory-utilization-gb {gib:g}"] if gib * GIB <= pool else []),
    ]
