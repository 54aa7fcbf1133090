"""Format a result as rows of text with a legend, for both the terminal and the HTML report."""

from collections.abc import Callable, Iterable
from typing import Any

from launcher.settings.sizes import format_size
from launcher.tuning.bench import ratios_to_rivals
from launcher.tuning.results import Run
from launcher.tuning.saved import SavedResult
from launcher.tuning.search import Comparison
from launcher.tuning.soak import PressureStep

Table = tuple[list[str], list[list[str]]]

_FIRST_TOKEN = "First p50/p95 ms"
_GAP = "Gap p50/p95 ms"
_MEANINGS = {
    "Workload": "its name, and the number of clients",
    "tok/s": "answer tokens a second, over all clients; to embed or rerank, input tokens",
    "Range": "the slowest and the fastest round; tok/s is the median",
    "Ratio": "our tok/s over each other server's, in the order of their rows",
    "Each": "tokens a second for the median request, with its wait",
    _FIRST_TOKEN: "the time to a request's first token, median and 95th percentile",
    _GAP: "the time between two tokens",
    "Failed": "requests that were refused or lost",
    "Peak": "the footprint: the most memory that the server's processes took from the pool",
    "RSS": "the most host memory that they held",
    "Pairs": "rounds run side by side, in alternating order; only these decide",
    "Gain": "the challenger's tok/s over the other's, in those rounds",
    "Pressure": "memory that another process held during the step",
    "Available": "memory that the machine had left after the step",
    "At rest": "memory after the step, without caches; a steady rise is a leak",
    "Overshoot": "how far the peak passed the budget",
    "Ok": "requests that were answered",
    "Cancelled": "requests that the client left on purpose",
    "Refused": "requests that got an error, such as 503 while memory was short",
    "Lost": "requests whose answer broke off",
    "Noise": "the change that the spread between rounds could explain",
}


def tables(result: SavedResult) -> list[Table]:
    """Return the table of a result's runs, and for a search also that of its comparisons."""
    if result.kind == "soak":
        steps = zip(result.runs, result.details.steps, strict=False)
        return [_table([_step_row(run, step) for run, step in steps])]
    runs = _table([_run_row(run, result) for run in result.runs])
    comparisons = result.details.comparisons
    return [runs, _table(list(map(_comparison_row, comparisons)))] if comparisons else [runs]


def legend(shown: Iterable[Table]) -> dict[str, str]:
    """Return the meaning of each column of these tables that needs one."""
    return {name: _MEANINGS[name] for headers, _ in shown for name in headers if name in _MEANINGS}


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f}"


def workload_label(run: Run) -> str:
    return f"{run.workload.name} x{run.workload.clients}"


def _table(rows: list[dict[str, str]]) -> Table:
    """Return the headers and the rows, without the columns that are empty in every row."""
    headers = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return headers, [[row[name] for name in headers] for row in rows]


def _cell(run: Run, show: Callable[[Any], str], *names: str) -> str:
    summary = run.summary
    return " / ".join(show(summary[name]) for name in names if summary[name] is not None)


def _latency_cells(run: Run) -> dict[str, str]:
    return {
        title: _cell(run, milliseconds, f"{name}_p50_seconds", f"{name}_p95_seconds")
        for title, name in ((_FIRST_TOKEN, "first_token"), (_GAP, "inter_token"))
    }


def _run_row(run: Run, result: SavedResult) -> dict[str, str]:
    """Return the cells of one run of `bench` or `tune`, by column."""
    is_bench = result.kind == "bench"

    def spread(pair: list[float]) -> str:
        return f"{pair[0]:,.1f}-{pair[1]:,.1f}"

    ratios = ratios_to_rivals(run, result.runs).values()
    return {
        "Server" if is_bench else "Settings": run.label,
        "Workload": workload_label(run) if is_bench else "",
        "tok/s": _cell(run, "{:,.1f}".format, "tokens_per_second"),
        "Range": _cell(run, spread, "tokens_per_second_range") if len(run.rounds) > 1 else "",
        "Ratio": " / ".join(f"{ratio:.2f}x" for ratio in ratios),
        "Each": _cell(run, "{:,.1f}".format, "request_tokens_per_second"),
        **_latency_cells(run),
        "Failed": _cell(run, str, "failures"),
        "Peak": _cell(run, format_size, "peak_footprint_bytes"),
        "RSS": "" if is_bench else _cell(run, format_size, "peak_rss_bytes"),
        "Note": run.note,
    }


def _comparison_row(comparison: Comparison) -> dict[str, str]:
    challenger_rate, incumbent_rate = comparison.rates
    return {
        "Challenger": comparison.challenger,
        "Against": comparison.incumbent,
        "Pairs": str(len(comparison.pairs)),
        "tok/s": f"{challenger_rate:,.1f} / {incumbent_rate:,.1f}" if comparison.pairs else "",
        "Gain": f"{challenger_rate / incumbent_rate - 1:+.0%}" if incumbent_rate else "",
        "Outcome": comparison.outcome,
    }


def _step_row(run: Run, step: PressureStep) -> dict[str, str]:
    """Return the cells of one step of `soak`, by column."""
    sizes = {
        "Pressure": step.pressure_bytes,
        "Available": step.available_bytes,
        "Peak": step.peak_footprint_bytes,
        "RSS": step.peak_rss_bytes if step.peak_device_bytes else None,  # on a CPU it is the peak
        "At rest": step.resting_bytes,
        "Overshoot": step.overshoot_bytes,
    }
    outcomes = ("ok", "cancelled", "refused", "lost")
    return {
        "Step": run.label.removeprefix("step "),
        **{title: format_size(size) if size else "" for title, size in sizes.items()},
        **{name.capitalize(): str(step.outcomes.get(name, 0)) for name in outcomes},
        "tok/s": _cell(run, "{:,.1f}".format, "tokens_per_second"),
        **_latency_cells(run),
    }
