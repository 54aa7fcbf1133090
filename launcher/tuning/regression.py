"""Compare two saved results, and decide whether the second is worse beyond the noise."""

import math
from dataclasses import dataclass
from statistics import fmean, variance

from launcher.errors import Problem, SettingsError
from launcher.tuning.results import Round, Run
from launcher.tuning.saved import SavedResult
from launcher.tuning.tables import Table, milliseconds, workload_label
from launcher.tuning.verdicts import best_run, own_runs

MIN_NOISE = 0.05
SINGLE_ROUND_NOISE = 0.20  # assumed where one round is all that a result has
_STANDARD_ERRORS = 3
_HIGH_NOISE = 0.25

# The field of `Round` for each figure that is judged. Only the rate is better when it is higher.
_RATE = "tok/s"
_FIGURES = {
    _RATE: "tokens_per_second",
    "first token, ms": "first_token_p50_seconds",
    "gap, ms": "inter_token_p50_seconds",
}


@dataclass(frozen=True)
class Change:
    """One figure of one workload in both results, as the geometric mean of its rounds."""

    subject: str
    figure: str
    before: float
    after: float
    noise: float  # the relative change that the rounds' own spread could explain

    @property
    def outcome(self) -> str:
        """Whether B is "worse", "better" or the "same"."""
        gain = self.after / self.before if self.figure == _RATE else self.before / self.after
        if abs(math.log(gain)) <= math.log1p(self.noise):
            return "same"
        return "better" if gain > 1 else "worse"


@dataclass(frozen=True)
class Difference:
    """How result B differs from result A."""

    changes: list[Change]
    faults: list[str]  # what is worse in B besides its figures, such as failed requests
    notes: list[str]  # what limits the comparison

    @property
    def is_worse(self) -> bool:
        return bool(self.faults) or any(change.outcome == "worse" for change in self.changes)

    def table(self) -> Table:
        def row(change: Change) -> list[str]:
            show = "{:,.1f}".format if change.figure == _RATE else milliseconds
            return [
                f"{change.subject}: {change.figure}",
                show(change.before),
                show(change.after),
                f"{change.after / change.before - 1:+.0%}",
                f"{change.noise:.0%}",
                change.outcome,
            ]

        return ["Figure", "A", "B", "Change", "Noise", "B is"], list(map(row, self.changes))

    def verdict(self) -> list[str]:
        """Return sentences that say whether B is worse, and in what."""
        if not self.is_worse:
            num_better = sum(change.outcome == "better" for change in self.changes)
            better = f" It is better in {num_better} of {len(self.changes)}." if num_better else ""
            return [f"Passed: B is not worse than A in any figure, beyond the noise.{better}"]
        worse = [
            f"{change.subject}: {change.figure} changed by {change.after / change.before - 1:+.0%}."
            for change in self.changes
            if change.outcome == "worse"
        ]
        return ["Failed: B is worse than A.", *self.faults, *worse]


def compare(before: SavedResult, after: SavedResult) -> Difference:
    """Compare the workloads that both results measured. Raise if they have none in common."""
    if before.kind != after.kind:
        message = f"A is from `{before.kind}` and B from `{after.kind}`. Compare two of one kind."
        raise SettingsError(Problem("", "", message))
    old_runs = _subjects(before)
    new_runs = _subjects(after)
    shared = [key for key in old_runs if key in new_runs]
    if not shared:
        message = (
            "A and B measured no workload in common. Run both with the same clients and lengths. "
            f"A was `{before.command}`, and B was `{after.command}`."
        )
        raise SettingsError(Problem("", "", message))
    changes: list[Change] = []
    faults = []
    for key in shared:
        old = old_runs[key]
        new = new_runs[key]
        changes += filter(None, (_change(figure, old, new) for figure in _FIGURES))
        # Under memory pressure a soak may refuse requests, so its own verdict is used instead.
        if after.kind != "soak" and _mean_failures(new) > _mean_failures(old):
            counts = f"{new.summary['failures']} in B, and {old.summary['failures']} in A"
            faults.append(f"{new.label}: failed requests were {counts}.")
    faults += after.details.faults
    if after.details.interrupted:
        faults.append("B was interrupted.")
    notes = [f"Only A measured {run.label}." for key, run in old_runs.items() if key not in shared]
    notes += [f"Only B measured {run.label}." for key, run in new_runs.items() if key not in shared]
    if any(len(runs[key].rounds) < 2 for runs in (old_runs, new_runs) for key in shared):
        notes.append(
            f"One round shows no spread, so its noise is taken as {SINGLE_ROUND_NOISE:.0%}. "
            "Measure with --repeats 3 or more."
        )
    if (noise := max((change.noise for change in changes), default=0)) > _HIGH_NOISE:
        notes.append(
            f"The rounds vary so much that a change of {noise:.0%} could go unseen. Measure on an "
            "idle machine, or with more --repeats."
        )
    return Difference(changes, faults, notes)


def _subjects(result: SavedResult) -> dict[object, Run]:
    """Return the runs to judge, each under a key that is equal for the same work in another result.

    A benchmark's rivals are left out, a search is its winner, and a soak's steps are its rounds.
    """
    runs = [run for run in result.runs if run.rounds]
    if result.kind == "bench":
        return {
            run.workload: Run(workload_label(run), run.workload, rounds=run.rounds)
            for run in own_runs(result)
        }
    if result.kind == "soak":
        rounds = [measured for run in runs for measured in run.rounds]
        return {run.workload: Run("all steps", run.workload, rounds=rounds) for run in runs[:1]}
    if result.details.best and (best := best_run(result)):
        return {best.workload: Run("the winner", best.workload, rounds=best.rounds)}
    return {(run.label, run.workload): run for run in runs}


def _change(figure: str, old: Run, new: Run) -> Change | None:
    """Compare one figure on a log scale, or return None if either run lacks it."""
    samples = [_logs(run.rounds, _FIGURES[figure]) for run in (old, new)]
    if not all(samples):
        return None
    squared_error = sum(variance(logs) / len(logs) for logs in samples if len(logs) > 1)
    floor = MIN_NOISE if min(map(len, samples)) > 1 else SINGLE_ROUND_NOISE
    noise = max(math.expm1(_STANDARD_ERRORS * math.sqrt(squared_error)), floor)
    before, after = (math.exp(fmean(logs)) for logs in samples)
    return Change(new.label, figure, before, after, noise)


def _logs(rounds: list[Round], name: str) -> list[float]:
    values = (getattr(measured, name) for measured in rounds)
    return [math.log(value) for value in values if value and value > 0]


def _mean_failures(run: Run) -> float:
    return fmean(measured.failures for measured in run.rounds)
