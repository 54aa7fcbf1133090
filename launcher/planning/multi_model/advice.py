"""Suggest changes that make several models fit. Each is tested by dividing the budget again."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from launcher.planning.advice import Change, as_flags, larger_budgets
from launcher.planning.derive import user_cache_limits
from launcher.planning.memory_estimate import MemoryEstimate
from launcher.settings.layers import flag_layer
from launcher.settings.table_keys import table_key
from launcher.settings.tables import Table

Fits = Callable[[Sequence[Table]], bool]


def advise(tables: Sequence[Table], estimate: MemoryEstimate, fits: Fits) -> str:
    """Return the text that lists the changes. `estimate` must have the machine's whole budget."""

    def fits_after(change: Change) -> bool:
        return fits([_with_change(table, change) for table in tables])

    suggestions = list(map(as_flags, larger_budgets(estimate, {}, fits_after)))
    relaxed = {
        key: value for table in tables for key, value in _relaxed_settings(table, estimate).items()
    }
    needs_flag = dict(relaxed)
    for table in tables:
        for key, value, changed in _table_edits(table, estimate):
            if fits([changed if candidate is table else candidate for candidate in tables]):
                suggestions.append(f"{key} = {json.dumps(value)} in [{table_key(table.name)}]")
                needs_flag.pop(key, None)
    suggestions += [
        as_flags({key: value}) for key, value in needs_flag.items() if fits_after({key: value})
    ]
    if "kv.max_context" in relaxed:  # otherwise only a short request must fit
        fewer_bits = next(filter(fits_after, ({"kv.bits": bits} for bits in (8, 4))), None)
        suggestions += [as_flags(fewer_bits)] if fewer_bits else []
    if not suggestions and relaxed:
        enough = [relaxed] if fits_after(relaxed) else larger_budgets(estimate, relaxed, fits_after)
        suggestions += map(as_flags, enough)
    if not suggestions:
        return "The pool is too small. Pin fewer models, or use smaller ones."
    return "\n  ".join(["Any one of these would fit:", *suggestions])


def _table_edits(table: Table, estimate: MemoryEstimate) -> Iterator[tuple[str, object, Table]]:
    """Yield each edit to a model's table that might help, as (key, value, edited table).

    Only values that come from the table itself are edited, since a line there would not override a
    flag.
    """
    if table.pinned:
        yield "pinned", False, replace(table, pinned=False)
    for key, value in _relaxed_settings(table, estimate).items():
        if table.layer.get(key) == table.resolved[key]:
            yield key, value, _with_change(table, {key: value})


def _relaxed_settings(table: Table, estimate: MemoryEstimate) -> Change:
    """Return the least demanding value for each memory-taking setting that the user set.

    The planner never lowers those itself.
    """
    lowest = {
        "kv.max_context": "auto",
        "batch.prefill_step": estimate.min_chunk,
        "model.draft": "none",
    }
    change: Change = dict.fromkeys(user_cache_limits(table.resolved), "auto")
    return change | {key: value for key, value in lowest.items() if table.resolved.set_by_user(key)}


def _with_change(table: Table, change: Change) -> Table:
    return replace(table, resolved=table.resolved.with_layer(flag_layer(change)))
