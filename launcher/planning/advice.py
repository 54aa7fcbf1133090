"""Suggest the smallest changes that make a plan fit. Each is tested by planning with it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from launcher.planning.derive import user_cache_limits
from launcher.planning.memory_estimate import MemoryEstimate, largest_chunk, longest
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.merge import ResolvedSettings
from launcher.settings.sizes import GIB, MIB

CONTEXT = "--context"  # not a setting: it shortens the request that the user asked about
Change = dict[str, Any]  # new values by setting key, as flags would give them
Fits = Callable[[Change], bool]  # whether the plan fits after a change

_MIN_CONTEXT = 16
_TOO_LARGE = (
    "The pool is too small. Use a smaller model, or one with fewer bits. `launch fit MODEL "
    "--bits 4,8` sizes those, and `launch fit` lists others."
)


def advise(
    estimate: MemoryEstimate,
    resolved: ResolvedSettings,
    asked_context: int | None,
    context: int,
    fits: Fits,
) -> str:
    """Return the text that lists the changes, any one of which lets `context` tokens fit.

    Single changes are tried first, and combinations only if none is enough. If kv.budget is too
    small, the change that raises it (`base`) is part of the others.
    """
    cache_bytes = estimate.model_spec.cache_bytes(context, estimate.min_chunk)
    base: Change = {} if estimate.within_kv_budget(context) else {"kv.budget": _mib(cache_bytes)}
    if base and fits(base):
        changes = [base]
    else:
        changes = [
            *larger_budgets(estimate, base, fits),
            *_smaller_settings(estimate, resolved, base, fits),
        ]
    changes += _fewer_kv_bits(estimate, context, base, fits)
    if not changes and (lowest := _lowest_user_settings(estimate, resolved)):
        changes = _with_enough_budget(estimate, base | lowest, fits)
        changes = changes or _fewer_kv_bits(estimate, context, base | lowest, fits)
    changes += _shorter_context(resolved, asked_context, context, fits)
    if not changes:
        return _TOO_LARGE
    return "\n  ".join(["Any one of these would fit:", *map(as_flags, changes)])


def larger_budgets(estimate: MemoryEstimate, base: Change, fits: Fits) -> Iterator[Change]:
    """Yield the smallest budget that fits, once as a fraction of the pool and once in GiB."""
    pool_bytes = estimate.hardware.pool_bytes
    for key, unit in (("memory.utilization", pool_bytes), ("memory.budget_gib", GIB)):
        hundredths = range(estimate.budget_bytes * 100 // unit + 1, pool_bytes * 100 // unit + 1)

        def change(value: int, key: str = key) -> Change:
            return base | {key: value / 100}

        yield from _first_that_fits(hundredths, change, fits)


def _with_enough_budget(estimate: MemoryEstimate, change: Change, fits: Fits) -> list[Change]:
    """Return `change`, with a larger budget if it needs one, or nothing if no budget is enough."""
    enough = change if fits(change) else next(larger_budgets(estimate, change, fits), None)
    return [enough] if enough else []


def _smaller_settings(
    estimate: MemoryEstimate, resolved: ResolvedSettings, base: Change, fits: Fits
) -> Iterator[Change]:
    """Yield lower values for settings that the user set, which the planner never lowers itself."""
    if limits := user_cache_limits(resolved):
        yield from _first_that_fits(
            range(max(limits.values()) // MIB, -1, -1),
            lambda size: base | {key: _mib(min(size * MIB, limits[key])) for key in limits},
            fits,
        )
    if resolved.set_by_user("batch.prefill_step"):

        def with_step(step: int) -> Change:
            return base | {"batch.prefill_step": step}

        user_step = estimate.settings.batch.prefill_step
        step = largest_chunk(user_step, estimate.min_chunk, lambda step: fits(with_step(step)))
        yield from filter(fits, [with_step(step)])
    if estimate.settings.model.draft:
        yield from filter(fits, [base | {"model.draft": "none"}])


def _fewer_kv_bits(
    estimate: MemoryEstimate, context: int, base: Change, fits: Fits
) -> list[Change]:
    """Suggest quantizing the KV cache to 8 or 4 bits.

    Each attempt sizes the model again, so none is made where quantizing cannot help.
    """
    has_growing_kv = any(
        cache.kind == "full" and not cache.opaque for cache in estimate.model_spec.caches
    )
    weights_fit = estimate.model_spec.weights_bytes < estimate.hardware.pool_bytes
    if not (has_growing_kv and weights_fit and context > estimate.short_context):
        return []
    changes: list[Change] = []
    for bits in (8, 4):
        if bits >= (estimate.settings.kv.bits or 16):
            continue
        bits_only: Change = {"kv.bits": bits}
        if fits(bits_only):
            return [*changes, bits_only]
        if not (base and fits(base)):
            changes += _with_enough_budget(estimate, base | bits_only, fits)
    return changes


def _lowest_user_settings(estimate: MemoryEstimate, resolved: ResolvedSettings) -> Change:
    """Return one change that lowers all of the user's memory-taking settings to their minimum."""
    change: Change = {key: 0 for key, size in user_cache_limits(resolved).items() if size}
    if (
        resolved.set_by_user("batch.prefill_step")
        and estimate.settings.batch.prefill_step > estimate.min_chunk
    ):
        change["batch.prefill_step"] = estimate.min_chunk
    return change | ({"model.draft": "none"} if estimate.settings.model.draft else {})


def _shorter_context(
    resolved: ResolvedSettings, asked_context: int | None, context: int, fits: Fits
) -> list[Change]:
    """Suggest the longest context that fits, through kv.max_context, --context or both."""
    user_context = (
        resolved["kv.max_context"].value if resolved.set_by_user("kv.max_context") else None
    )

    def change(length: int) -> Change:
        limits = {
            "kv.max_context": user_context if asked_context else context,
            CONTEXT: asked_context,
        }
        return {key: length for key, limit in limits.items() if limit and limit > length}

    if not fits(change(_MIN_CONTEXT)):
        return []
    extra_tokens = longest(context - _MIN_CONTEXT, lambda extra: fits(change(_MIN_CONTEXT + extra)))
    return [change(_MIN_CONTEXT + extra_tokens)]


def _first_that_fits(
    values: Sequence[int], change: Callable[[int], Change], fits: Fits
) -> Iterator[Change]:
    """Yield the change for the first of `values` that fits, if the last one does.

    A larger budget can also raise some costs, so `fits` may not be monotonic. The result still
    fits, because bisection ends on a value that it has tested.
    """
    if values and fits(change(values[-1])):
        yield change(values[bisect_left(values, True, key=lambda value: fits(change(value)))])


def _mib(size: int) -> str:
    return f"{math.ceil(size / MIB)}MiB"


def as_flags(change: Change) -> str:
    """Format a change as command-line flags."""
    return " ".join(
        f"{key if key == CONTEXT else DECLARATIONS[key].flag} {value}"
        for key, value in change.items()
    )
