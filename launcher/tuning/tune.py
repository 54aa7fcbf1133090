"""`launch tune`: search for the best settings and save a profile, or sweep given values."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.hardware.detect import declare
from launcher.planner import Planner
from launcher.settings.profiles import Header
from launcher.settings.saving import check_destination, save_profile, user_overrides
from launcher.tuning.bench import Progress, check_context
from launcher.tuning.candidates import axes, changed_values, describe, first_guess, plan_with, vet
from launcher.tuning.results import Result, Run, command_line, versions
from launcher.tuning.search import Objective, Search, is_met
from launcher.tuning.trial_runner import TrialFailed, Trials, load_key
from launcher.tuning.workloads import Workload

_FIGURES = ("tokens_per_second", "first_token_p95_seconds", "peak_footprint_bytes")


def tune(
    planner: Planner,
    workload: Workload,
    objective: Objective,
    seconds: float,
    output: Path,
    progress: Progress,
) -> Result:
    """Search for up to `seconds`, and write a profile with the user's settings and the changes."""
    start = planner.plan()
    check_context(start, [workload])
    check_destination(output, planner.profile)
    with closing(Trials(start, workload)) as trials:
        search = Search(
            start, lambda values: vet(planner, values, workload), trials, objective, progress
        )
        try:
            search.run(first_guess(start, workload), axes(start, workload), seconds)
        except KeyboardInterrupt:
            progress("Interrupted; keeping the best so far")
        except TrialFailed as error:
            if not search.start.run.rounds:
                raise
            progress(str(error))
    if not search.start.run.rounds:
        raise LaunchError(
            "Not one trial was finished, so nothing was written. Raise --time-limit, or shorten "
            "the workload with --prompt-tokens and --max-tokens."
        )
    best = search.best
    changed = changed_values(start, best.plan, best.values)
    details = {
        "best": best.run.label,
        "confirmed": search.confirmed,
        "model_loads": trials.loads,
        "within_limit": all(is_met(objective.score(measured)) for measured in best.run.rounds),
        "comparisons": list(map(asdict, search.comparisons)),
    }
    evidence = {
        "model": start.fit.model_spec.name,
        "hardware": start.hardware.name,
        "command": command_line(start.settings.server.api_key),
        "changed": describe(changed) if changed else "nothing: no change beat the noise",
        "confirmed": search.confirmed,
        "versions": versions(),
        "workload": _without_none(asdict(workload) | asdict(objective)),
        "start": _without_none({name: search.start.run.summary[name] for name in _FIGURES}),
        "best": _without_none({name: best.run.summary[name] for name in _FIGURES}),
    }
    header = Header(
        description=f"Tuned for {workload.clients} clients, {workload.name}",
        basis="measured",
        hardware=declare(start.hardware),
        evidence=evidence,
    )
    overrides = user_overrides(start.merged, *(table.layer for table in planner.tables()))
    save_profile(output, planner.profile, header, overrides | changed)
    return Result("tune", best.plan, search.runs, trials.memory, details)


def sweep(
    planner: Planner,
    workload: Workload,
    choices: Mapping[str, Sequence[str]],
    repeats: int,
    progress: Progress,
) -> Result:
    """Measure every combination of `choices`. Repeats interleave among those that share a load."""
    start = planner.plan()
    check_context(start, [workload])
    result = Result("tune", start)
    groups = dict[str, list[Any]]()
    for combination in product(*choices.values()):
        raw = dict(zip(choices, combination, strict=True))
        resolved = plan_with(planner, raw, "--sweep").merged
        values = {
            key: next(origin.value for origin in resolved.history[key] if origin.where == "--sweep")
            for key in raw
        }
        run = Run(describe(values), workload, values)
        result.runs.append(run)
        plan = vet(planner, values, workload)
        if isinstance(plan, str):
            run.note = plan
        else:
            groups.setdefault(load_key(plan), []).append((plan, run))
    with closing(Trials(start, workload)) as trials:
        try:
            for plan, run in (pair for group in groups.values() for pair in group * repeats):
                try:
                    run.rounds.append(trials.measure(plan, math.inf))
                    progress(f"{run.label}: {run.rounds[-1].tokens_per_second:.1f} tok/s")
                except TrialFailed as error:
                    run.note = str(error)
        except KeyboardInterrupt:
            progress("Interrupted; showing what was measured")
    result.memory = trials.memory
    result.details = {"model_loads": trials.loads}
    return result


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the values that are None, since TOML has no null."""
    return {key: value for key, value in values.items() if value is not None}
