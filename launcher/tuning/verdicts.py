"""Say in a few sentences how a benchmark, a search, a sweep or a soak came out."""

from collections import Counter
from statistics import median

from launcher.settings.sizes import format_size
from launcher.tuning.bench import ratios_to_rivals
from launcher.tuning.results import Run
from launcher.tuning.saved import SavedResult
from launcher.tuning.search import MIN_GAIN, Comparison
from launcher.tuning.servers import OURS
from launcher.tuning.soak import STEPS
from launcher.tuning.tables import milliseconds


def verdict(result: SavedResult) -> list[str]:
    """Return the sentences that end a command's output."""
    if result.kind == "bench":
        return _bench_verdict(result)
    if result.kind == "soak":
        return _soak_verdict(result)
    best = best_run(result)
    if best is None:
        return ["No combination ran without a failure."]
    return _search_verdict(result, best) if result.details.best else _sweep_verdict(result, best)


def has_failed(result: SavedResult) -> bool:
    """Return whether a soak found a fault, or did not reach its end."""
    return bool(result.details.faults) or result.details.interrupted


def best_run(result: SavedResult) -> Run | None:
    """Return the winner of a search, or a sweep's fastest run without failures."""
    if result.kind != "tune":
        return None
    if result.details.best:
        return next(run for run in result.runs if run.label == result.details.best and run.rounds)
    return max(_successful(result), key=_rate, default=None)


def own_runs(result: SavedResult) -> list[Run]:
    """Return a benchmark's runs of our own server, or else those of the server at its --url."""
    runs = [run for run in result.runs if run.rounds]
    return [run for run in runs if run.label == OURS] or runs


def _bench_verdict(result: SavedResult) -> list[str]:
    sentences = []
    for run in own_runs(result):
        summary = run.summary
        clients = "1 client" if run.workload.clients == 1 else f"{run.workload.clients} clients"
        text = f"{clients}, {run.workload.name}: {_rate(run):,.1f} tok/s"
        if (seconds := summary["first_token_p50_seconds"]) is not None:
            arrival = "a first token" if run.workload.max_tokens else "an answer"
            text += f", with {arrival} after {milliseconds(seconds)} ms"
        for rival, ratio in ratios_to_rivals(run, result.runs).items():
            text += f"; {ratio:.2f} times the rate of {rival}"
        sentences.append(f"{text}.")
    failures: Counter[str] = Counter()
    for run in result.runs:
        failures[run.label] += run.summary["failures"] or 0
    sentences += [
        f"Failed requests on {label}: {count}. They skew its figures."
        for label, count in failures.items()
        if count
    ]
    return sentences or ["No round was finished."]


def _sweep_verdict(result: SavedResult, best: Run) -> list[str]:
    sentences = [f"Fastest: {best.label}, at {_rate(best):,.1f} tok/s."]
    runner_up = max(
        (run for run in _successful(result) if run is not best), key=_rate, default=None
    )
    if runner_up is None:
        return sentences
    if min(len(best.rounds), len(runner_up.rounds)) < 2:
        certainty = "One round cannot tell that from noise: raise --repeats."
    elif min(_rates(best)) > max(_rates(runner_up)):
        certainty = "It was ahead in every round."
    else:
        certainty = "Their rounds overlap, so that may be noise."
    lead = _rate(best) / _rate(runner_up) - 1
    return [*sentences, f"That is {lead:.0%} ahead of {runner_up.label}. {certainty}"]


def _search_verdict(result: SavedResult, best: Run) -> list[str]:
    """Name the winner and the comparison that decided, and explain each row that looks faster."""
    details = result.details
    comparisons = details.comparisons or []

    def last_challenge(run: Run) -> Comparison | None:
        return next((item for item in reversed(comparisons) if item.challenger == run.label), None)

    if best is result.runs[0]:
        sentences = ["The starting values stay: no change was shown to gain more than the noise."]
    else:
        sentences = [f"Best: {best.label} ({'' if details.confirmed else 'not '}confirmed)."]
        won = [item for item in comparisons if item.challenger == best.label and item.has_won]
        sentences += [f"It {_describe(item)}." for item in won[-1:]]
    for run in result.runs:
        if run.rounds and _rate(run) > _rate(best) * (1 + MIN_GAIN) > 0:
            lead = f"{run.label} is {_rate(run) / _rate(best) - 1:.0%} ahead in the table"
            challenge = last_challenge(run)
            if run.note:
                sentences.append(f"{lead}, but was ruled out: {run.note.rstrip('.')}.")
            elif challenge and not challenge.has_won:
                sentences.append(f"{lead}, but {_describe(challenge)}: {challenge.outcome}.")
            else:
                sentences.append(f"{lead}, but its rounds ran at other times than the winner's.")
    if not details.within_limit:
        sentences.append(
            "The winner does not always meet the objective: see its failures and first-token times."
        )
    return sentences


def _describe(comparison: Comparison) -> str:
    """Return a clause on how a challenger did, whose subject is left to the caller."""
    if not comparison.pairs:
        return f"was never run side by side with {comparison.incumbent}"
    challenger_rate, incumbent_rate = comparison.rates
    return (
        f"gave {challenger_rate:,.1f} tok/s against {incumbent_rate:,.1f} for "
        f"{comparison.incumbent}, side by side"
    )


def _soak_verdict(result: SavedResult) -> list[str]:
    details = result.details
    if details.faults:
        sentences = [f"Failed: {' '.join(details.faults)}"]
    elif details.interrupted:
        sentences = [f"Failed: it was interrupted after {len(details.steps)} of {STEPS} steps."]
    else:
        sentences = [
            "Passed: the footprint stayed within the budget, no request was lost, the engine never "
            "restarted, and memory did not keep growing."
        ]
    if not details.steps:
        return sentences
    outcomes = sum((Counter(step.outcomes) for step in details.steps), Counter[str]())
    peak_bytes = max(step.peak_footprint_bytes for step in details.steps)
    sentences.append(
        f"Of {outcomes.total():,} requests, {outcomes['ok']:,} were answered, "
        f"{outcomes['cancelled']:,} cancelled on purpose, {outcomes['refused']:,} refused and "
        f"{outcomes['lost']:,} lost. The footprint peaked at {format_size(peak_bytes)} of "
        f"{format_size(result.budget_bytes or 0)}."
    )
    for title, name in (
        ("A first token took", "first_token"),
        ("Each later one took", "inter_token"),
    ):
        typical = [run.summary[f"{name}_p50_seconds"] for run in result.runs]
        slow = [run.summary[f"{name}_p95_seconds"] for run in result.runs]
        if any(typical) and any(slow):
            sentences.append(
                f"{title} {milliseconds(median(filter(None, typical)))} ms at the median, and "
                f"{milliseconds(max(filter(None, slow)))} ms at the worst step's 95th percentile."
            )
    return sentences


def _successful(result: SavedResult) -> list[Run]:
    return [run for run in result.runs if run.rounds and _rate(run) and not run.summary["failures"]]


def _rates(run: Run) -> list[float]:
    return [measured.tokens_per_second for measured in run.rounds]


def _rate(run: Run) -> float:
    return median(_rates(run))
