"""A result as one self-contained HTML page."""

import io
from collections import defaultdict
from collections.abc import Iterator
from html import escape
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from launcher.settings.sizes import GIB, format_size
from launcher.tuning.results import Result, Run
from launcher.tuning.tables import table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 76rem; padding: 0 1rem }
body { color: #1c2330; background: #fff }
code { overflow-wrap: anywhere }
.charts { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fit, minmax(22rem, 1fr)) }
svg { width: 100%; max-width: 40rem; height: auto }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { border-bottom: 1px solid #d8dde6; padding: .3rem .7rem; text-align: right }
td { white-space: nowrap }
:is(th, td):first-child { text-align: left; white-space: normal }
.fault { color: #b3261e; font-weight: 600 }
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


def render(result: Result) -> str:
    document, (headers, rows) = result.document(), table(result)
    facts = [document["created"], *(f"{k} {v}" for k, v in document["versions"].items())]
    if plan := result.plan:
        facts[:0] = [
            plan.fit.shape.name,
            plan.hardware.name,
            f"budget {format_size(plan.budget.bytes)}",
        ]
    with matplotlib.rc_context(_PLOT_STYLE):
        charts = "".join(map(_svg, _figures(result)))

    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = line("th", headers) + "".join(line("td", row) for row in rows)
    faults = "".join(
        f'<p class="fault">{escape(text)}</p>' for text in result.details.get("faults", ())
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>launch {result.kind}</title><style>{_STYLE}</style>
<h1>launch {result.kind}</h1>
<p>{escape(" · ".join(facts))}<br><code>{escape(document["command"])}</code></p>{faults}
<div class="charts">{charts}</div>
<div class="scroll"><table>{lines}</table></div>
</html>
"""


def _figures(result: Result) -> Iterator[Figure]:
    series: dict[str, list[Run]] = defaultdict(list)
    for run in result.runs:
        if run.summary["first_token_p95_seconds"] is not None:
            name = f"{run.label}, {run.workload.name}" if result.kind == "bench" else None
            best = run.label == result.details.get("best")
            series[
                name or ("best" if best else "steps" if result.kind == "soak" else "trials")
            ].append(run)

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
        yield _finish(figure, axes)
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
    if result.memory and result.plan:
        figure, axes = _chart("Memory over time", "seconds", "footprint (GiB)")
        for label in dict.fromkeys(point["label"] for point in result.memory):
            points = [
                (p["seconds"], p["footprint_bytes"] / GIB)
                for p in result.memory
                if p["label"] == label
            ]
            axes.plot(*zip(*points, strict=True), label=label)
        axes.axhline(
            result.plan.budget.bytes / GIB, color="#b3261e", linestyle="--", label="budget"
        )
        yield _finish(figure, axes)


def _chart(title: str, x: str, y: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    return figure, figure.add_subplot(title=title, xlabel=x, ylabel=y)


def _finish(figure: Figure, axes: Any) -> Figure:
    axes.set(xlim=(0, axes.dataLim.x1 * 1.05), ylim=(0, axes.dataLim.y1 * 1.1))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + text.getvalue().partition("<svg")[2]
