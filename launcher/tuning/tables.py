"""Format a result as rows of text, for both the terminal and the HTML report."""

from collections.abc import Callable
from typing import Any

from launcher.settings.sizes import format_size
from launcher.tuning.bench import ratios_to_rivals
from launcher.tuning.results import Result, Run

Table = tuple[list[str], list[list[str]]]


def table(result: Result) -> Table:
    """Return a result's headers and rows, leaving out columns that are empty in every row."""
    if result.kind == "soak":
        rows = [_step_row(step) for step in result.details["steps"]]
    else:
        rows = [_run_row(run, result) for run in result.runs]
    headers = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return headers, [[row[name] for name in headers] for row in rows]


def _run_row(run: Run, result: Result) -> dict[str, str]:
    """Return the cells of one run of `bench` or `tune`, by column."""
    summary = run.summary
    is_bench = result.kind == "bench"

    def cell(show: Callable[[Any], str], *names: str) -> str:
        return " / ".join(show(summary[name]) for name in names if summary[name] is not None)

    def milliseconds(seconds: float) -> str:
        return f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f}"

    def spread(pair: list[float]) -> str:
        return f"{pair[0]:,.1f}-{pair[1]:,.1f}"

    ratios = ratios_to_rivals(run, result.runs)
    return {
        "Server" if is_bench else "Settings": run.label,
        "Workload": f"{run.workload.name} x{run.workload.clients}" if is_bench else "",
        "tok/s": cell("{:,.1f}".format, "tokens_per_second"),
        "Range": cell(spread, "tokens_per_second_range") if len(run.rounds) > 1 else "",
        "Ratio": " / ".join(f"{ratio:.2f}x" for ratio in ratios),
        "Each": cell("{:,.1f}".format, "request_tokens_per_second"),
        "First p50/p95 ms": cell(
            milliseconds, "first_token_p50_seconds", "first_token_p95_seconds"
        ),
        "Gap p50/p95 ms": cell(milliseconds, "inter_token_p50_seconds", "inter_token_p95_seconds"),
        "Failed": cell(str, "failures"),
        "Peak": cell(format_size, "peak_footprint_bytes"),
        "RSS": "" if is_bench else cell(format_size, "peak_rss_bytes"),
        "Note": run.note,
    }


def _step_row(step: dict[str, Any]) -> dict[str, str]:
    """Return the cells of one step of `soak`, by column."""
    sizes = {
        "Pressure": "pressure",
        "Available": "available",
        "Footprint": "peak_footprint",
        "RSS": "peak_rss",
        "Device": "peak_device",
        "MLX active": "mlx_active",
        "MLX cached": "mlx_cached",
        "MLX peak": "mlx_peak",
        "At rest": "resting",
        "Overshoot": "overshoot",
    }
    values = {title: step[f"{name}_bytes"] for title, name in sizes.items()}
    row = {title: "" if size is None else format_size(size) for title, size in values.items()}
    outcomes = ("ok", "cancelled", "refused", "lost")
    return row | {name.capitalize(): str(step["outcomes"].get(name, 0)) for name in outcomes}
