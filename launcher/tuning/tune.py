"""`launch tune`: a search that ends in a profile, or a plain sweep."""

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
from launcher.settings.declarations import BUDGET_KEYS
from launcher.settings.profiles import Header
from launcher.settings.saving import check_destination, save_profile, user_overrides
from launcher.tuning.bench import Progress, check_context
from launcher.tuning.candidates import axes, describe, first_guess, plan_with, vetted
from launcher.tuning.results import Result, Run, command_line, versions
from launcher.tuning.search import Objective, Search, is_met
from launcher.tuning.trial_runner import TrialFailed, Trials, load_key
from launcher.tuning.workloads import Workload

_PROMPT_CACHE = ("prompt_cache.enabled", "prompt_cache.limit")
_SEARCHED = ("batch.", "allocator.", *_PROMPT_CACHE, "mlx.", "cuda.graphs")
_RECORDED = (*_SEARCHED, "model.name", *BUDGET_KEYS)
_FIGURES = ("tokens_per_second", "first_token_p95_seconds", "peak_footprint_bytes")


def tune(
    planner: Planner,
    workload: Workload,
    objective: Objective,
    seconds: float,
    output: Path,
    progress: Progress,
) -> Result:
    start = planner.plan()
    check_context(start, [workload])
    check_destination(output, planner.profile)
    with closing(Trials(start, workload)) as trials:
        search = Search(start, lambda v: vetted(planner, v, workload), trials, objective, progress)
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
    details = {"best": best.run.label, "confirmed": search.confirmed, "model_loads": trials.loads}
    details["within_limit"] = all(is_met(objective.score(each)) for each in best.run.rounds)
    evidence = {
        "model": start.fit.model_spec.name,
        "hardware": start.hardware.name,
        "command": command_line(start.settings.server.api_key),
        "changed": best.run.label if best.values else "nothing: the starting values are best",
        "confirmed": search.confirmed,
        "versions": versions(),
        "workload": _known(asdict(workload) | asdict(objective)),
        "start": _known({name: search.start.run.summary[name] for name in _FIGURES}),
        "best": _known({name: best.run.summary[name] for name in _FIGURES}),
    }
    header = Header(
        description=f"Tuned for {workload.clients} clients, {workload.name}",
        basis="measured",
        hardware=declare(start.hardware),
        evidence=evidence,
    )
    values = {
        key: best.plan.merged[key].value
        for key in start.merged.history
        if key.startswith(_RECORDED)
    }
    if best.plan.merged["prompt_cache.limit"].layer == "derived":
        del values["prompt_cache.limit"]  # as a setting, it would have to fit beside a request
    unset = {key: None for key, value in best.values.items() if value is None}
    given = user_overrides(start.merged, *(table.own for table in planner.tables()))
    save_profile(output, planner.profile, header, given | unset | _known(values))
    return Result("tune", best.plan, search.runs, trials.memory, details)


def sweep(
    planner: Planner,
    workload: Workload,
    choices: Mapping[str, Sequence[str]],
    repeats: int,
    progress: Progress,
) -> Result:
    """Every combination, with the repeats interleaved among those that share a loaded model."""
    start = planner.plan()
    check_context(start, [workload])
    result, groups = Result("tune", start), dict[str, list[Any]]()
    for combination in product(*choices.values()):
        raw = dict(zip(choices, combination, strict=True))
        asked = plan_with(planner, raw, "--sweep").merged
        values = {
            key: next(o.value for o in asked.history[key] if o.where == "--sweep") for key in raw
        }
        result.runs.append(run := Run(describe(values), workload, values))
        if isinstance(plan := vetted(planner, values, workload), str):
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
    result.memory, result.details = trials.memory, {"model_loads": trials.loads}
    return result


def _known(values: Mapping[str, Any]) -> dict[str, Any]:
    """TOML has no null."""
    return {key: value for key, value in values.items() if value is not None}
