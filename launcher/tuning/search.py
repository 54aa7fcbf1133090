"""Searching one setting at a time, and keeping only gains that stand above the noise."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean, median, stdev
from typing import Any, Protocol

from launcher.planning.plan import Plan
from launcher.tuning.candidates import Values, describe, effective
from launcher.tuning.results import Round, Run
from launcher.tuning.trial_runner import TrialFailed
from launcher.tuning.workloads import Workload

MIN_GAIN = 0.02
_T_95 = {2: 6.31, 3: 2.92, 4: 2.35, 5: 2.13}  # Student's t, one-sided, by the number of pairs
_PLAIN_GAIN = 0.3  # after a first look that agreed, one pair is enough for a gain this large
_FAILED, _LATE = -1000, -100  # scores below any rate: a round that failed, or missed the limit
_GIVE_UP = 1.25  # a first look ends when it has taken this many times the best's time


class Measurer(Protocol):
    workload: Workload

    def measure(self, plan: Plan, deadline: float, give_up_seconds: float = ...) -> Round: ...


@dataclass(frozen=True)
class Objective:
    """Throughput; with a limit, any result within it beats any result over it."""

    first_token_seconds: float | None = None

    def score(self, measured: Round) -> float:
        """On a log scale, so that a difference is a relative gain."""
        if measured.failures or not measured.tokens:
            return _FAILED
        limit, first = self.first_token_seconds, measured.first_token_p95_seconds or math.inf
        if limit and first > limit:
            return _LATE - math.log(first)
        return math.log(measured.tokens_per_second)


def is_met(score: float) -> bool:
    return score > _LATE / 2


@dataclass(frozen=True, eq=False)
class Candidate:
    values: Values
    plan: Plan
    run: Run


class Search:
    def __init__(
        self,
        start: Plan,
        vet: Callable[[Values], Plan | str],
        trials: Measurer,
        objective: Objective,
        progress: Callable[[str], None],
    ) -> None:
        self._vet, self._trials, self._objective, self._progress = vet, trials, objective, progress
        self.start = self.best = Candidate({}, start, Run(describe({}), trials.workload))
        self.runs = [self.start.run]
        self.confirmed = False
        self._known = {effective(start)}

    def run(self, guess: Values, axes: dict[str, list[Any]], seconds: float) -> None:
        end = self._deadline = time.monotonic() + seconds
        try:
            self._measure(self.start)
            # Time for the confirmation is set aside: two pairs with the starting profile.
            self._deadline = end - min(4.5 * self._seconds(self.start), seconds / 3)
            self._try(guess)
            while any([self._improve(key, values) for key, values in axes.items()]):  # noqa: C419
                pass
        except TimeoutError:
            self._progress("The time for searching is over")
        self._deadline = end
        if self.best is not self.start:
            self._progress("Confirming the winner against the starting profile")
            try:
                self.confirmed = self._beats(self.best, self.start)
            except TimeoutError:
                return
            self.best = self.best if self.confirmed else self.start

    def _improve(self, key: str, values: list[Any]) -> bool:
        before = self.best
        falling = all(values) and values == sorted(values, reverse=True)
        for value in values:
            current = self.best.plan.merged[key].value
            if self._try({**self.best.values, key: value}) < 0 and falling and value < current:
                break  # if less is worse, still less is too
        return self.best is not before

    def _try(self, values: Values) -> float:
        """Look once, and let values that look better challenge the best. Returns the first gain."""
        candidate = self._candidate(values)
        if candidate is None:
            return 0
        try:
            # With a first-token limit, a slower round may still win.
            patience = 10 if self._objective.first_token_seconds else _GIVE_UP
            score = self._measure(candidate, patience * self._seconds(self.best))
            gain = score - median(map(self._objective.score, self.best.run.rounds))
            if gain > MIN_GAIN and self._beats(candidate, self.best, looked=gain):
                self.best = candidate
                self._progress(f"Keeping {describe(candidate.values)}")
        except TrialFailed as error:
            candidate.run.note = str(error)
            self._progress(f"{candidate.run.label}: {error}")
            return 0
        return 0 if not is_met(score) or abs(gain) < MIN_GAIN else gain

    def _candidate(self, values: Values) -> Candidate | None:
        """None if it was tried already, or cannot run."""
        plan = self._vet(values)
        identity = describe(values) if isinstance(plan, str) else effective(plan)
        if identity in self._known:
            return None
        run = Run(describe(values), self._trials.workload, values)
        self.runs.append(run)
        self._known.add(identity)
        if isinstance(plan, str):
            run.note = plan
            return None
        return Candidate(values, plan, run)

    def _beats(self, challenger: Candidate, holder: Candidate, looked: float = 0) -> bool:
        """Fresh pairs in alternating order, until the gain is clear or gone."""
        gains: list[float] = []
        while len(gains) < max(_T_95):
            order = (holder, challenger)[:: -1 if len(gains) % 2 else 1]
            scores = {each: self._measure(each, 10 * self._seconds(each)) for each in order}
            gains.append(scores[challenger] - scores[holder])
            if mean(gains) < MIN_GAIN:
                return False
            if min(looked, *gains) > _PLAIN_GAIN:
                return True
            pairs = len(gains)
            if pairs > 1 and mean(gains) > _T_95[pairs] * stdev(gains) / pairs**0.5:
                return True
        return False

    def _measure(self, candidate: Candidate, give_up_seconds: float = 1e9) -> float:
        measured = self._trials.measure(candidate.plan, self._deadline, give_up_seconds)
        candidate.run.rounds.append(measured)
        self._progress(f"{candidate.run.label}: {measured.tokens_per_second:.1f} tok/s")
        over = (measured.peak_footprint_bytes or 0) > candidate.plan.budget.bytes
        return _FAILED if over else self._objective.score(measured)

    @staticmethod
    def _seconds(candidate: Candidate) -> float:
        return median(each.seconds for each in candidate.run.rounds)
