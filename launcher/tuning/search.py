"""Search for better settings one at a time, keeping only gains that exceed the noise."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import mean, median, stdev
from typing import Any, Protocol

from launcher.planning.plan import Plan
from launcher.tuning.candidates import Values, describe, settings_key
from launcher.tuning.results import Round, Run
from launcher.tuning.trial_runner import TrialFailed
from launcher.tuning.workloads import Workload

MIN_GAIN = 0.02
_T_95 = {2: 6.31, 3: 2.92, 4: 2.35, 5: 2.13}  # Student's t, one-sided, by the number of pairs
_OBVIOUS_GAIN = 0.3  # one pair confirms a gain this large, if the first round showed it too
# Both scores are below that of any real throughput.
_FAILED_SCORE = -1000
_LATE_SCORE = -100  # for a round that missed the first-token limit
_WON = "it won"
_OUT_OF_TIME = "the search ended first"
_GIVE_UP_FACTOR = 1.25  # abandon a first round after this multiple of the best candidate's time


class Measurer(Protocol):
    """Runs one round of the workload under a plan. `Trials` is the real implementation."""

    workload: Workload

    def measure(self, plan: Plan, deadline: float, give_up_seconds: float = ...) -> Round: ...


@dataclass(frozen=True)
class Objective:
    """Maximise throughput. With a first-token limit, any round within it beats any over it."""

    first_token_seconds: float | None = None

    def score(self, measured: Round) -> float:
        """Score a round on a log scale, so that a difference of scores is a relative gain."""
        if measured.failures or not measured.tokens:
            return _FAILED_SCORE
        limit = self.first_token_seconds
        first_token_p95 = measured.first_token_p95_seconds or math.inf
        if limit and first_token_p95 > limit:
            return _LATE_SCORE - math.log(first_token_p95)
        return math.log(measured.tokens_per_second)


def is_met(score: float) -> bool:
    """Return whether a score comes from a round that succeeded within the first-token limit."""
    return score > _LATE_SCORE / 2


@dataclass(frozen=True, eq=False)
class Candidate:
    """Values to try on top of the starting profile, with their plan and their measurements."""

    values: Values
    plan: Plan
    run: Run


@dataclass
class Comparison:
    """Rounds of two candidates that ran side by side. The field names are JSON keys."""

    challenger: str
    incumbent: str
    pairs: list[tuple[float, float]] = field(default_factory=list)  # their tok/s, in that order
    outcome: str = _OUT_OF_TIME

    @property
    def has_won(self) -> bool:
        return self.outcome == _WON

    @property
    def rates(self) -> tuple[float, float]:
        """The challenger's and the incumbent's mean tok/s, or zeros if no pair was finished."""
        pairs = self.pairs or [(0.0, 0.0)]
        return mean(pair[0] for pair in pairs), mean(pair[1] for pair in pairs)


class Search:
    """A coordinate search: vary one setting at a time, until no change is an improvement.

    `vet` returns the plan for some values, or the reason to skip them. After `run`, `best` is the
    winner, and `confirmed` says whether it beat the starting profile in fresh rounds.
    """

    def __init__(
        self,
        start: Plan,
        vet: Callable[[Values], Plan | str],
        trials: Measurer,
        objective: Objective,
        progress: Callable[[str], None],
    ) -> None:
        self._vet = vet
        self._trials = trials
        self._objective = objective
        self._progress = progress
        self.start = self.best = Candidate({}, start, Run(describe({}), trials.workload))
        self.runs = [self.start.run]
        self.comparisons: list[Comparison] = []
        self.confirmed = False
        self._seen = {settings_key(start)}

    def run(self, guess: Values, axes: dict[str, list[Any]], seconds: float) -> None:
        """Try `guess`, search along `axes`, and confirm the winner, all within `seconds`."""
        end = self._deadline = time.monotonic() + seconds
        try:
            self._measure(self.start)
            # Time for the confirmation is set aside: two pairs with the starting profile.
            self._deadline = end - min(4.5 * self._median_seconds(self.start), seconds / 3)
            self._try(guess)
            improved = True
            while improved:
                improved = False
                for key, values in axes.items():
                    improved |= self._improve(key, values)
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
        """Try each value of one setting, and return whether the best candidate changed."""
        before = self.best
        # Values such as 0, None and False mean off or unlimited, and are in no order of size.
        is_descending = all(values) and values == sorted(values, reverse=True)
        for value in values:
            current = self.best.plan.merged[key].value
            if (
                self._try({**self.best.values, key: value}) < 0
                and is_descending
                and value < current
            ):
                break  # a smaller value was worse, so even smaller ones will be too
        return self.best is not before

    def _try(self, values: Values) -> float:
        """Measure one round with `values`. If it looks better, let it challenge the best.

        Return the gain in that first round, or 0 if the round was inconclusive.
        """
        candidate = self._new_candidate(values)
        if candidate is None:
            return 0
        try:
            # With a first-token limit, a slower round may still win.
            patience = 10 if self._objective.first_token_seconds else _GIVE_UP_FACTOR
            score = self._measure(candidate, patience * self._median_seconds(self.best))
            gain = score - median(map(self._objective.score, self.best.run.rounds))
            if gain > MIN_GAIN and self._beats(candidate, self.best, first_gain=gain):
                self.best = candidate
                self._progress(f"Keeping {describe(candidate.values)}")
        except TrialFailed as error:
            candidate.run.note = str(error)
            self._progress(f"{candidate.run.label}: {error}")
            return 0
        except TimeoutError:
            if not candidate.run.rounds:
                candidate.run.note = _OUT_OF_TIME
            raise
        return 0 if not is_met(score) or abs(gain) < MIN_GAIN else gain

    def _new_candidate(self, values: Values) -> Candidate | None:
        """Return a candidate for `values`, or None if they were already tried or cannot run."""
        plan = self._vet(values)
        identity = describe(values) if isinstance(plan, str) else settings_key(plan)
        if identity in self._seen:
            return None
        run = Run(describe(values), self._trials.workload, values)
        self.runs.append(run)
        self._seen.add(identity)
        if isinstance(plan, str):
            run.note = plan
            return None
        return Candidate(values, plan, run)

    def _beats(self, challenger: Candidate, incumbent: Candidate, first_gain: float = 0) -> bool:
        """Return whether `challenger` is significantly better, by a paired t-test on fresh rounds.

        Pairs of rounds run in alternating order, until the gain is either clear or gone.
        `first_gain` is the gain in the challenger's first round.
        """
        comparison = Comparison(challenger.run.label, incumbent.run.label)
        self.comparisons.append(comparison)
        gains: list[float] = []
        while len(gains) < max(_T_95):
            order = (challenger, incumbent) if len(gains) % 2 else (incumbent, challenger)
            try:
                scores = {
                    candidate: self._measure(candidate, 10 * self._median_seconds(candidate))
                    for candidate in order
                }
            except TrialFailed:
                comparison.outcome = "a trial failed"
                raise
            comparison.pairs.append((_last_rate(challenger), _last_rate(incumbent)))
            gains.append(scores[challenger] - scores[incumbent])
            if mean(gains) < MIN_GAIN:
                is_sound = is_met(scores[challenger])
                comparison.outcome = "no gain" if is_sound else "it missed the objective"
                return False
            num_pairs = len(gains)
            if min(first_gain, *gains) > _OBVIOUS_GAIN or (
                num_pairs > 1 and mean(gains) > _T_95[num_pairs] * stdev(gains) / num_pairs**0.5
            ):
                comparison.outcome = _WON
                return True
        comparison.outcome = "within the noise"
        return False

    def _measure(self, candidate: Candidate, give_up_seconds: float = 1e9) -> float:
        """Run one round and return its score. Exceeding the budget counts as a failure."""
        measured = self._trials.measure(candidate.plan, self._deadline, give_up_seconds)
        candidate.run.rounds.append(measured)
        self._progress(f"{candidate.run.label}: {measured.tokens_per_second:.1f} tok/s")
        is_over_budget = (measured.peak_footprint_bytes or 0) > candidate.plan.budget.bytes
        score = _FAILED_SCORE if is_over_budget else self._objective.score(measured)
        if is_over_budget:
            candidate.run.note = "it passed the budget"
        elif not is_met(score):
            has_failed = score == _FAILED_SCORE
            candidate.run.note = "requests failed" if has_failed else "first tokens came too late"
        return score

    @staticmethod
    def _median_seconds(candidate: Candidate) -> float:
        return median(measured.seconds for measured in candidate.run.rounds)


def _last_rate(candidate: Candidate) -> float:
    return candidate.run.rounds[-1].tokens_per_second
