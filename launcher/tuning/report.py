"""Render a result as a self-contained HTML page."""

import io
from collections import defaultdict
from collections.abc import Iterator
from html import escape
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from launcher.settings.sizes import GIB
from launcher.tuning.regression import Difference
from launcher.tuning.results import Run
from launcher.tuning.saved import SavedResult
from launcher.tuning.tables import Table, legend, tables
from launcher.tuning.verdicts import best_run, has_failed, verdict

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 76rem; padding: 0 1rem }
body { color: #1c2330; background: #fff }
code { overflow-wrap: anywhere }
.charts { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fit, minmax(22rem, 1fr)) }
svg { width: 100%; max-width: 40rem; height: auto }
.scroll { overflow-x: auto; margin-bottom: 1.5rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { border-bottom: 1px solid #d8dde6; padding: .3rem .7rem; text-align: right }
td { white-space: nowrap }
:is(th, td):first-child { text-align: left; white-space: normal }
.verdict { font-size: 1.15rem; border-left: 4px solid #2ca02c; padding-left: .8rem }
.best { font-weight: 600; background: #eef7ee }
dl { display: grid; grid-template-columns: auto 1fr; gap: 0 1rem; font-size: 14px; color: #555e6e }
dd { margin: 0 }
.fault { color: #b3261e; border-color: #b3261e }
"""
_PLOT_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "legend.fontsize": "small",
}
_LABEL_STYLE = {"fontsize": "small", "ha": "center", "va": "center"}
_LABEL_OFFSETS = ((9, 7), (-9, 7), (9, -8), (-9, -8))


def render(result: SavedResult, difference: Difference | None = None) -> str:
    """Return the page: the set-up, the verdict, charts, the tables and their legend.

    With `difference`, `result` is the later of two, and the page opens with their comparison.
    """
    with matplotlib.rc_context(_PLOT_STYLE):
        charts = "".join(map(_svg, _figures(result)))
    (headers, rows), *other_tables = shown = tables(result)
    if result.kind == "tune":  # the charts label each point with its row's number
        rows = [[f"{number}. {row[0]}", *row[1:]] for number, row in enumerate(rows, 1)]
    winner = best_run(result)
    best_row = next((index for index, run in enumerate(result.runs) if run is winner), None)
    body = _html_table((headers, rows), best_row) + "".join(map(_html_table, other_tables))
    comparison = ""
    if difference:
        shown.append(difference.table())
        comparison = (
            _html_verdict([*difference.verdict(), *difference.notes], difference.is_worse)
            + _html_table(difference.table())
            + "<h2>B</h2>"
        )
    meanings = "".join(
        f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in legend(shown).items()
    )
    facts = " · ".join([result.setup, result.created, result.software])
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>launch {result.kind}</title><style>{_STYLE}</style>
<h1>launch {result.kind}</h1>{comparison}
<p>{escape(facts)}<br><code>{escape(result.command)}</code></p>
{_html_verdict(verdict(result), has_failed(result))}
<div class="charts">{charts}</div>
{body}
<dl>{meanings}</dl>
</html>
"""


def _html_verdict(sentences: list[str], is_failure: bool) -> str:
    classes = "verdict fault" if is_failure else "verdict"
    return f'<p class="{classes}">{"<br>".join(map(escape, sentences))}</p>'


def _html_table(table: Table, best_row: int | None = None) -> str:
    def line(tag: str, cells: list[str], is_best: bool = False) -> str:
        inner = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
        return f'<tr class="best">{inner}</tr>' if is_best else f"<tr>{inner}</tr>"

    headers, rows = table
    lines = "".join(line("td", row, index == best_row) for index, row in enumerate(rows))
    return f'<div class="scroll"><table>{line("th", headers)}{lines}</table></div>'


def _figures(result: SavedResult) -> Iterator[Figure]:
    """Yield the charts that apply: throughput against latency, scaling, and memory over time."""
    series: dict[str, list[Run]] = defaultdict(list)
    for run in result.runs:
        if run.summary["first_token_p95_seconds"] is not None:
            series[_series_name(run, result)].append(run)

    def column(runs: list[Run], name: str) -> list[float]:
        return [run.summary[name] for run in runs]

    if series:
        figure, axes = _chart("Throughput against latency", "first token, p95 (s)", "tokens/s")
        for name, runs in series.items():
            axes.plot(
                column(runs, "first_token_p95_seconds"),
                column(runs, "tokens_per_second"),
                "o",
                label=name,
            )
        _label_points(axes, result)
        yield _finish(figure, axes, zoom=result.kind == "tune")
    if result.kind == "bench" and series:
        figure, axes = _chart("Scaling with clients", "clients", "tokens/s")
        for name, runs in series.items():
            runs = sorted(runs, key=lambda run: run.workload.clients)
            clients = [run.workload.clients for run in runs]
            (drawn,) = axes.plot(clients, column(runs, "tokens_per_second"), "o-", label=name)
            ranges = zip(*(run.summary["tokens_per_second_range"] for run in runs), strict=True)
            axes.vlines(clients, *ranges, color=drawn.get_color())
        axes.xaxis.get_major_locator().set_params(integer=True)
        yield _finish(figure, axes)
    if result.memory and result.budget_bytes:
        figure, axes = _chart("Memory over time", "seconds", "footprint (GiB)")
        for label in dict.fromkeys(point.label for point in result.memory):
            points = [
                (point.seconds, point.footprint_bytes / GIB)
                for point in result.memory
                if point.label == label
            ]
            axes.plot(*zip(*points, strict=True), label=label)
        axes.axhline(result.budget_bytes / GIB, color="#b3261e", linestyle="--", label="budget")
        yield _finish(figure, axes)


def _series_name(run: Run, result: SavedResult) -> str:
    """Return the legend entry under which a run is plotted."""
    if result.kind != "tune":
        return f"{run.label}, {run.workload.name}" if result.kind == "bench" else "steps"
    if run is best_run(result):
        return "best"
    searched = result.details.best is not None
    return "starting values" if searched and run is result.runs[0] else "trials, by their rows"


def _label_points(axes: Any, result: SavedResult) -> None:
    """Label each point. Neighbours get different offsets, since trials often lie close together."""
    points = sorted(
        (run.summary["tokens_per_second"], first_token_seconds, number, run.workload.clients)
        for number, run in enumerate(result.runs, 1)
        if (first_token_seconds := run.summary["first_token_p95_seconds"]) is not None
    )
    for (rate, first_token_seconds, number, clients), offset in zip(
        points, cycle(_LABEL_OFFSETS), strict=False
    ):
        text = f"x{clients}" if result.kind == "bench" else str(number)
        axes.annotate(
            text, (first_token_seconds, rate), offset, textcoords="offset points", **_LABEL_STYLE
        )


def _chart(title: str, x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    return figure, figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)


def _finish(figure: Figure, axes: Any, zoom: bool = False) -> Figure:
    """Add the legend and set the limits. The axes start at zero unless `zoom` is set."""
    if zoom:
        axes.margins(0.12)
    else:
        axes.set(xlim=(0, axes.dataLim.x1 * 1.1), ylim=(0, axes.dataLim.y1 * 1.1))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + text.getvalue().partition("<svg")[2]
