"""Changes that make several models fit. Each is found by dividing the budget again."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from launcher.planning.advice import Change, as_flags, larger_budgets
from launcher.planning.derive import held_caches
from launcher.planning.memory_estimate import MemoryEstimate
from launcher.settings.layers import flag_layer
from launcher.settings.table_keys import table_key
from launcher.settings.tables import Table

Fits = Callable[[Sequence[Table]], bool]


def advise(tables: Sequence[Table], whole: MemoryEstimate, fits: Fits) -> str:
    """`whole` has the machine's budget."""

    def fits_after(change: Change) -> bool:
        return fits([_under(table, change) for table in tables])

    ways = list(map(as_flags, larger_budgets(whole, {}, fits_after)))
    fixed = {key: value for table in tables for key, value in _releases(table, whole).items()}
    unedited = dict(fixed)
    for table in tables:
        for key, value, changed in _edits(table, whole):
            if fits([changed if each is table else each for each in tables]):
                ways.append(f"{key} = {json.dumps(value)} in [{table_key(table.name)}]")
                unedited.pop(key, None)
    ways += [as_flags({key: value}) for key, value in unedited.items() if fits_after({key: value})]
    if "kv.max_context" in fixed:  # otherwise only a short request must fit
        fewer = next(filter(fits_after, ({"kv.bits": bits} for bits in (8, 4))), None)
        ways += [as_flags(fewer)] if fewer else []
    if not ways and fixed:
        enough = [fixed] if fits_after(fixed) else larger_budgets(whole, fixed, fits_after)
        ways += map(as_flags, enough)
    if not ways:
        return "The pool is too small. Pin fewer models, or use smaller ones."
    return "\n  ".join(["Any one of these would fit:", *ways])


def _edits(table: Table, whole: MemoryEstimate) -> Iterator[tuple[str, object, Table]]:
    """A line in a table would not beat a flag, so only its own settings are edited."""
    if table.pinned:
        yield "pinned", False, replace(table, pinned=False)
    for key, value in _releases(table, whole).items():
        if table.own.get(key) == table.merged[key]:
            yield key, value, _under(table, {key: value})


def _releases(table: Table, whole: MemoryEstimate) -> Change:
    """What the user fixed is never lowered for them."""
    least = {"kv.max_context": "auto", "batch.prefill_step": whole.min_chunk, "model.draft": "none"}
    change: Change = dict.fromkeys(held_caches(table.merged), "auto")
    return change | {key: value for key, value in least.items() if table.merged.set_by_user(key)}


def _under(table: Table, change: Change) -> Table:
    return replace(table, merged=table.merged.under(flag_layer(change)))
