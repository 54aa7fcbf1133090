"""The smallest changes that make a plan fit. Each is found by making the changed plan."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from launcher.planning.derive import held_caches
from launcher.planning.memory_estimate import MemoryEstimate, largest_chunk, longest
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.merge import ResolvedSettings
from launcher.settings.sizes import GIB, MIB

CONTEXT = "--context"  # a change may also shorten the request that was asked about
Change = dict[str, Any]  # settings by key, as flags would give them
Fits = Callable[[Change], bool]

_LEAST_CONTEXT = 16


def advise(
    fit: MemoryEstimate,
    merged: ResolvedSettings,
    asked_context: int | None,
    context: int,
    fits: Fits,
) -> str:
    """`context` is the length that must fit, and `fits` tells whether it does after a change."""
    cache = fit.model_spec.cache_bytes(context, fit.min_chunk)
    base: Change = {} if fit.within_kv_budget(context) else {"kv.budget": _mib(cache)}
    if base and fits(base):
        changes = [base]
    else:
        changes = [*larger_budgets(fit, base, fits), *_smaller_settings(fit, merged, base, fits)]
    changes += _fewer_kv_bits(fit, context, base, fits)
    if not changes and (least := _all_released(fit, merged)):
        changes = _with_enough_budget(fit, base | least, fits)
        changes = changes or _fewer_kv_bits(fit, context, base | least, fits)
    changes += _shorter_context(merged, asked_context, context, fits)
    if not changes:
        return "The pool is too small. Use a smaller model, or one with fewer bits."
    return "\n  ".join(["Any one of these would fit:", *map(as_flags, changes)])


def larger_budgets(fit: MemoryEstimate, base: Change, fits: Fits) -> Iterator[Change]:
    pool = fit.hardware.pool_bytes
    for key, unit in (("memory.utilization", pool), ("memory.budget_gib", GIB)):
        hundredths = range(fit.budget_bytes * 100 // unit + 1, pool * 100 // unit + 1)

        def change(value: int, key: str = key) -> Change:
            return base | {key: value / 100}

        yield from _first_that_fits(hundredths, change, fits)


def _with_enough_budget(fit: MemoryEstimate, change: Change, fits: Fits) -> list[Change]:
    enough = change if fits(change) else next(larger_budgets(fit, change, fits), None)
    return [enough] if enough else []


def _smaller_settings(
    fit: MemoryEstimate, merged: ResolvedSettings, base: Change, fits: Fits
) -> Iterator[Change]:
    """What the user fixed is never lowered for them, so lowering it is theirs to do."""
    if held := held_caches(merged):
        yield from _first_that_fits(
            range(max(held.values()) // MIB, -1, -1),
            lambda size: base | {key: _mib(min(size * MIB, held[key])) for key in held},
            fits,
        )
    if merged.set_by_user("batch.prefill_step"):

        def with_step(step: int) -> Change:
            return base | {"batch.prefill_step": step}

        own = fit.settings.batch.prefill_step
        step = largest_chunk(own, fit.min_chunk, lambda step: fits(with_step(step)))
        yield from filter(fits, [with_step(step)])
    if fit.draft:
        yield from filter(fits, [base | {"model.draft": "none"}])


def _fewer_kv_bits(fit: MemoryEstimate, context: int, base: Change, fits: Fits) -> list[Change]:
    """Each try sizes the model again, so it is left out where it cannot help."""
    grows = any(group.kind == "full" and not group.opaque for group in fit.model_spec.caches)
    loads = fit.model_spec.weights_bytes < fit.hardware.pool_bytes
    if not (grows and loads and context > fit.short_context):
        return []
    changes: list[Change] = []
    for bits in (bits for bits in (8, 4) if bits < (fit.settings.kv.bits or 16)):
        alone: Change = {"kv.bits": bits}
        if fits(alone):
            return [*changes, alone]
        if not (base and fits(base)):
            changes += _with_enough_budget(fit, base | alone, fits)
    return changes


def _all_released(fit: MemoryEstimate, merged: ResolvedSettings) -> Change:
    change: Change = {key: 0 for key, size in held_caches(merged).items() if size}
    if merged.set_by_user("batch.prefill_step") and fit.settings.batch.prefill_step > fit.min_chunk:
        change["batch.prefill_step"] = fit.min_chunk
    return change | ({"model.draft": "none"} if fit.draft else {})


def _shorter_context(
    merged: ResolvedSettings, asked: int | None, context: int, fits: Fits
) -> list[Change]:
    promised = merged["kv.max_context"].value if merged.set_by_user("kv.max_context") else None

    def change(length: int) -> Change:
        limits = {"kv.max_context": promised if asked else context, CONTEXT: asked}
        return {key: length for key, limit in limits.items() if limit and limit > length}

    if not fits(change(_LEAST_CONTEXT)):
        return []
    more = longest(context - _LEAST_CONTEXT, lambda n: fits(change(_LEAST_CONTEXT + n)))
    return [change(_LEAST_CONTEXT + more)]


def _first_that_fits(
    values: Sequence[int], change: Callable[[int], Change], fits: Fits
) -> Iterator[Change]:
    """Bisection ends on a value that it has tried, even where a larger budget costs more."""
    if values and fits(change(values[-1])):
        yield change(values[bisect_left(values, True, key=lambda value: fits(change(value)))])


def _mib(size: int) -> str:
    return f"{math.ceil(size / MIB)}MiB"


def as_flags(change: Change) -> str:
    return " ".join(
        f"{key if key == CONTEXT else DECLARATIONS[key].flag} {value}"
        for key, value in change.items()
    )
