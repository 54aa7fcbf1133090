"""The text beside a result's table: the verdict, and the legend of the columns."""

from collections.abc import Sequence

from launcher.tuning.results import Result, Run

_COLUMNS = {
    "Workload": "its name, and the number of clients",
    "tok/s": "answer tokens a second, over all clients; the median round",
    "Range": "the slowest and the fastest round",
    "Ratio": "our tok/s over each other server's, in the order of their rows",
    "Each": "tokens a second for the median request, with its wait",
    "First p50/p95 ms": "the time to a request's first token, median and 95th percentile",
    "Gap p50/p95 ms": "the time between two tokens",
    "Failed": "requests that were refused or lost",
    "Peak": "the most memory that the server's processes took from the pool",
}


def legend(result: Result, headers: Sequence[str]) -> list[tuple[str, str]]:
    """Return (column, meaning) for each of `headers` that has an explanation."""
    shown = [] if result.kind == "soak" else headers
    return [(name, _COLUMNS[name]) for name in shown if name in _COLUMNS]


def best_run(result: Result) -> Run | None:
    """Return the winner of a search, or a sweep's fastest run without failures."""
    if result.kind != "tune":
        return None
    if "best" in result.details:
        return next(run for run in result.runs if run.label == result.details["best"])
    successful = [run for run in result.runs if run.rounds and not run.summary["failures"]]
    return max(successful, key=_rate, default=None)


def verdict(result: Result) -> list[str]:
    """Return sentences that state the outcome of a search or a sweep."""
    best = best_run(result)
    details = result.details
    if best is None:
        return []
    if "best" not in details:
        return [f"Fastest: {best.label}, at {_rate(best):,.1f} tok/s. Its lead may be noise."]
    start = result.runs[0]
    if best is start:
        sentences = ["The starting values are best: no change gained more than the noise."]
    else:
        sentences = [
            f"Best: {best.label} ({'' if details['confirmed'] else 'not '}confirmed).",
            f"It gave {_rate(best):,.1f} tok/s, and the starting values {_rate(start):,.1f}.",
        ]
    if not details["within_limit"]:
        sentences.append(
            "It does not always meet the objective: see its failures and first-token times."
        )
    return sentences


def _rate(run: Run) -> float:
    return float(run.summary["tokens_per_second"])
