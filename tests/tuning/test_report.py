"""The tables, verdicts and pages of results, and `launch report`."""

import json
import re
from dataclasses import asdict

import pytest
from click.testing import CliRunner

from launcher.cli.main import launch
from launcher.errors import SettingsError
from launcher.tuning.regression import compare
from launcher.tuning.report import render
from launcher.tuning.results import Result, Round, Run
from launcher.tuning.saved import SavedResult, read_result
from launcher.tuning.search import Comparison
from launcher.tuning.tables import legend, tables
from launcher.tuning.verdicts import verdict
from launcher.tuning.workloads import Workload
from tests.support.commands import ROOT

RELEASED = ROOT / "tests/released/0.1.0"


def run(label, *rates, failures=0, clients=4, first_token=0.1):
    """Return a run with synthetic figures, and one round for each of `rates`."""
    rounds = [
        Round(1, rate, rate, 5, first_token, 0.2, 0.01, 0.02, 0.03, failures, 2**30)
        for rate in rates
    ]
    return Run(label, Workload("uniform", clients), rounds=rounds)


def saved(kind, *runs, **details):
    return SavedResult.model_validate(Result(kind, None, list(runs), details=details).document())


def released(kind, **details):
    document = json.loads((RELEASED / f"{kind}.json").read_text())
    document["details"] |= details
    return SavedResult.model_validate(document)


def report(*arguments):
    return CliRunner().invoke(launch, ["report", *map(str, arguments)], catch_exceptions=False)


def test_a_search_page_has_its_verdict_and_a_number_for_each_measured_point():
    runs = [run("start", 100), run("too large"), run("a<b", 150), run("slow", 90)]
    comparisons = [asdict(Comparison("a<b", "start", [(148, 101), (152, 99)], "it won"))]
    page = render(saved("tune", *runs, best="a<b", confirmed=True, comparisons=comparisons))
    assert "Best: a&lt;b (confirmed).<br>It gave 150.0 tok/s against 100.0 for start" in page
    assert '<tr class="best"><td>3. a&lt;b</td>' in page
    assert sorted(re.findall(r">(\d)</text>", page)) == ["1", "3", "4"]


def test_a_search_explains_each_row_that_is_ahead_of_its_winner():
    runs = [run("start", 100), run("lucky", 136), run("late", 120), run("greedy", 150)]
    runs[3].note = "it passed the budget"
    comparisons = [
        Comparison("lucky", "start", [(97, 103)], "no gain"),
        Comparison("late", "start"),
    ]
    result = saved("tune", *runs, best="start", comparisons=list(map(asdict, comparisons)))
    assert verdict(result) == [
        "The starting values stay: no change was shown to gain more than the noise.",
        "lucky is 36% ahead in the table, but gave 97.0 tok/s against 103.0 for start, side by "
        "side: no gain.",
        "late is 20% ahead in the table, but was never run side by side with start: the search "
        "ended first.",
        "greedy is 50% ahead in the table, but was ruled out: it passed the budget.",
    ]
    assert tables(result)[1][1][0] == ["lucky", "start", "1", "97.0 / 103.0", "-6%", "no gain"]


def test_a_sweep_names_its_fastest_run_without_a_failure():
    runs = [run("a", 9, 11), run("b", 19, 21), run("c", 30, 30, failures=1)]
    assert verdict(saved("tune", *runs)) == [
        "Fastest: b, at 20.0 tok/s.",
        "That is 100% ahead of a. It was ahead in every round.",
    ]
    assert "may be noise" in verdict(saved("tune", run("a", 9, 20), run("b", 19, 21)))[1]
    assert verdict(saved("tune", run("too large"))) == ["No combination ran without a failure."]


def test_a_bench_ends_with_its_rate_against_each_rival():
    assert verdict(saved("bench", run("launch", 20), run("mlx-lm", 10, failures=2))) == [
        "4 clients, uniform: 20.0 tok/s, with a first token after 100 ms; 2.00 times the rate of "
        "mlx-lm.",
        "Failed requests on mlx-lm: 2. They skew its figures.",
    ]


def test_a_soak_has_passed_or_failed_with_its_latency():
    first, _, first_token, later_tokens = verdict(released("soak"))
    assert first.startswith("Passed: ")
    assert first_token.startswith("A first token took ") and " ms " in later_tokens
    assert verdict(released("soak", faults=["1 was lost."]))[0] == "Failed: 1 was lost."
    assert verdict(released("soak", interrupted=True, steps=[])) == [
        "Failed: it was interrupted after 0 of 7 steps."
    ]


def test_the_legend_explains_every_figure():
    for result in (saved("bench", run("launch", 20, 21), run("mlx-lm", 10)), released("soak")):
        ((headers, _),) = shown = tables(result)
        assert list(legend(shown)) == headers[1:]
        assert "First p50/p95 ms" in headers


@pytest.mark.parametrize("kind", ["bench", "tune", "soak"])
def test_a_released_result_is_shown_and_is_no_worse_than_itself(kind):
    path = RELEASED / f"{kind}.json"
    assert report(path).stdout.endswith("\n".join(verdict(read_result(path))) + "\n")
    done = report(path, path)
    assert done.exit_code == 0
    assert done.stdout.splitlines()[-1].startswith("Passed: B is not worse")


@pytest.mark.parametrize(
    ("after", "is_worse"),
    [
        (run("launch", 79, 80, 81), True),
        (run("launch", 96, 97, 98), False),
        (run("launch", 60, 80, 110), False),
        (run("launch", 130, 131, 132), False),
        (run("launch", 99, 100, 101, first_token=0.2), True),
        (run("launch", 99, 100, 101, failures=1), True),
        (run("launch", 0, 0, 0, failures=4), True),
        (run("launch", 90), False),
        (run("launch", 70), True),
    ],
)
def test_what_is_worse_beyond_the_noise(after, is_worse):
    before = saved("bench", run("launch", 99, 100, 101), run("mlx-lm", 50, 50, 50))
    slower_rival = run("mlx-lm", 5, 5, 5)
    assert compare(before, saved("bench", after, slower_rival)).is_worse == is_worse


def test_a_regression_exits_1_and_is_drawn(tmp_path):
    for name, rates in (("a", (99, 101)), ("b", (49, 51))):
        Result("bench", None, [run("launch", *rates)]).write(tmp_path / name)
    done = report(tmp_path / "a", tmp_path / "b", "--report", tmp_path / "page.html")
    assert done.exit_code == 1
    assert done.stdout.endswith("Failed: B is worse than A.\nuniform x4: tok/s changed by -50%.\n")
    assert 'class="verdict fault">Failed: B is worse' in (tmp_path / "page.html").read_text()
    assert report(tmp_path / "a", "--report", tmp_path / "a").exit_code == 2


def test_a_pass_that_rests_on_noisy_rounds_says_so():
    steady, noisy = (saved("bench", run("launch", *rates)) for rates in ((99, 101), (60, 140)))
    assert compare(steady, steady).notes == []
    assert "could go unseen" in compare(steady, noisy).notes[0]


def test_a_soak_that_failed_is_worse():
    assert compare(released("soak"), released("soak", faults=["1 was lost."])).is_worse


def test_results_that_measured_different_things_are_not_compared():
    bench = saved("bench", run("launch", 10))
    with pytest.raises(SettingsError, match="no workload in common"):
        compare(bench, saved("bench", run("launch", 10, clients=1)))
    with pytest.raises(SettingsError, match="two of one kind"):
        compare(bench, released("soak"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-20], "not complete JSON"),
        (lambda text: "[]", "holds no measurements"),
        (lambda text: text.replace('"schema":1', '"schema":2', 1), "Upgrade"),
        (lambda text: text.replace('"tokens":12', '"tokens":"many"', 1), "runs.0.rounds.0.tokens"),
        (lambda text: text.replace('"details":{', '"details":{"best":"x",'), "winner"),
    ],
)
def test_a_damaged_result_is_refused_with_the_cause(tmp_path, damage, cause):
    text = json.dumps(json.loads((RELEASED / "bench.json").read_text()), separators=(",", ":"))
    (tmp_path / "result").write_text(text, "utf-8-sig")
    assert read_result(tmp_path / "result").model == read_result(RELEASED / "bench.json").model
    (tmp_path / "result").write_text(damage(text))
    with pytest.raises(SettingsError, match=cause):
        read_result(tmp_path / "result")
