"""The HTML report, the verdict and the legend of a result."""

import re

from launcher.tuning.captions import legend, verdict
from launcher.tuning.report import render
from launcher.tuning.results import Result, Round, Run
from launcher.tuning.tables import table
from launcher.tuning.workloads import Workload


def run(label, rate, failures=0):
    """Return a run of two identical rounds with synthetic figures, or of none if `rate` is 0."""
    rounds = [Round(1, rate, rate, 5, 0.1, 0.2, 0.01, 0.02, 0.03, failures, 2**30)] * 2
    return Run(label, Workload("uniform", 4), rounds=rounds if rate else [])


def test_a_search_page_has_its_verdict_and_a_number_for_each_measured_point():
    runs = [run("start", 100), run("too large", 0), run("a<b", 150), run("lucky", 160)]
    details = {"best": "a<b", "confirmed": True, "within_limit": True}
    page = render(Result("tune", None, runs, details=details))
    assert "Best: a&lt;b (confirmed). It gave 150.0 tok/s, and the starting values 100.0." in page
    assert '<tr class="best"><td>3. a&lt;b</td>' in page
    assert re.findall(r">(\d)</text>", page) == ["1", "3", "4"]


def test_a_sweep_names_its_fastest_run_without_a_failure():
    result = Result("tune", None, [run("a", 10), run("b", 20), run("c", 30, failures=1)])
    assert verdict(result)[0].startswith("Fastest: b, at 20.0 tok/s.")
    assert verdict(Result("tune", None, [run("too large", 0)])) == []


def test_the_legend_explains_every_figure_of_a_bench():
    result = Result("bench", None, [run("launch", 20), run("mlx-lm", 10)])
    headers, _ = table(result)
    assert "Ratio" in headers
    assert [name for name, _ in legend(result, headers)] == headers[1:]
