"""The search's decisions, on a scripted machine whose best values are known."""

from random import Random

import pytest

from launcher.planner import Planner
from launcher.settings.layers import flag_layer
from launcher.settings.profiles import load_profile, shipped_profiles
from launcher.tuning.candidates import axes, changed_values, first_guess, vet
from launcher.tuning.results import Round
from launcher.tuning.search import Objective, Search
from launcher.tuning.trial_runner import TrialFailed, load_key
from launcher.tuning.workloads import Workload
from tests.support.plans import MACHINE, plan_for, size_here

WORKLOAD = Workload("uniform", 16)


class ScriptedTrials:
    """Stands in for `Trials`. The throughput is `speed(settings)`, with 2% noise."""

    workload = WORKLOAD

    def __init__(self, speed, seed=0):
        self.speed = speed
        self.random = Random(seed)
        self.plans = []

    def measure(self, plan, deadline, give_up_seconds=None):
        self.plans.append(plan)
        rate = self.speed(plan.settings) * self.random.gauss(1, 0.02)
        return Round(0.01, 100, rate, first_token_p95_seconds=plan.settings.batch.parallel / 10)


@pytest.fixture
def search(tiny):
    def run(trials, overrides=None, objective=None):
        layers = (flag_layer({"model.name": str(tiny()), **(overrides or {})}),)
        planner = Planner(MACHINE, load_profile("cpu"), layers, {}, size_here)
        start = planner.plan()
        searcher = Search(
            start,
            lambda values: vet(planner, values, WORKLOAD),
            trials,
            objective or Objective(),
            lambda _: None,
        )
        searcher.run(first_guess(start, WORKLOAD), axes(start, WORKLOAD), 600)
        return searcher

    return run


def test_it_finds_and_confirms_real_gains_on_one_loaded_model(search):
    trials = ScriptedTrials(
        lambda settings: (
            settings.batch.parallel * (1.3 if settings.batch.prefill_step == 512 else 1)
        )
    )
    searcher = search(trials)
    batch = searcher.best.plan.settings.batch
    assert (batch.parallel, batch.prefill_step, searcher.confirmed) == (16, 512, True)
    assert len({load_key(plan) for plan in trials.plans}) == 1


def test_noise_alone_changes_nothing(search):
    assert [search(ScriptedTrials(lambda _: 100, seed)).best.values for seed in range(5)] == [
        {}
    ] * 5


def test_a_candidate_that_the_time_limit_cuts_off_says_so(search):
    def speed(_):
        if len(trials.plans) > 1:
            raise TimeoutError
        return 100

    trials = ScriptedTrials(speed)
    last = search(trials).runs[-1]
    assert (last.rounds, last.note) == ([], "the search ended first")


def test_each_challenge_is_recorded_with_its_outcome(search):
    lucky_rounds = iter([150])

    def speed(settings):
        return next(lucky_rounds, 100) if settings.batch.parallel == 16 else 100

    trials = ScriptedTrials(speed)
    trials.random.gauss = lambda mean, _: mean
    searcher = search(trials)
    (comparison,) = searcher.comparisons
    assert searcher.best is searcher.start
    assert (comparison.pairs, comparison.outcome) == ([(100, 100)], "no gain")
    assert "batch.parallel=16" in comparison.challenger


def test_a_value_that_is_back_where_it_started_is_no_change(tiny):
    values = {"batch.parallel": 16, "batch.max_prefill": 8, "allocator.cache_limit": None}
    tuned = plan_for(tiny(), {"batch.parallel": 16, "batch.max_prefill": 8})
    assert changed_values(plan_for(tiny()), tuned, values) == {"batch.parallel": 16}


def test_what_the_user_fixed_stays_fixed(search):
    trials = ScriptedTrials(lambda settings: settings.batch.parallel)
    search(trials, {"batch.parallel": 2})
    assert {plan.settings.batch.parallel for plan in trials.plans} == {2}


def test_a_first_token_limit(search):
    searcher = search(
        ScriptedTrials(lambda settings: settings.batch.parallel), objective=Objective(0.9)
    )
    assert searcher.best.plan.settings.batch.parallel == 8


def test_it_survives_a_crash_and_never_runs_what_the_ledger_rules_out(search):
    def speed(settings):
        if settings.batch.parallel == 16:
            raise TrialFailed("The trial failed: signal 11")
        return settings.batch.parallel

    searcher = search(trials := ScriptedTrials(speed), {"memory.budget_gib": 0.3})
    assert searcher.best.plan.settings.batch.parallel == 8
    assert {run.note for run in searcher.runs} == {
        "",
        "The trial failed: signal 11",
        "the ledger rules it out",
    }
    assert all(plan.model.shortfall is None for plan in trials.plans)


def test_cuda_graphs_are_searched_and_their_limit_only_while_they_are_on(tiny):
    flags = flag_layer({"model.name": str(tiny())})
    planner = Planner(MACHINE, load_profile("cuda"), (flags,), {}, size_here).simulated()
    assert axes(planner.plan(), WORKLOAD)["cuda.graphs"] == [False, True]
    limit = {"mlx.max_mb_per_buffer": 100}
    assert vet(planner, limit, WORKLOAD) == "it has no effect without CUDA graphs"
    with_graphs = vet(planner, limit | {"cuda.graphs": True}, WORKLOAD)
    assert load_key(with_graphs) != load_key(vet(planner, {}, WORKLOAD))


@pytest.mark.parametrize("clients", [1, 3, 16])
def test_no_candidate_makes_short_prompts_wait_behind_a_long_one(tiny, clients):
    plan = plan_for(tiny(), {"batch.parallel": 8})
    workload = Workload("uniform", clients)
    assert min(axes(plan, workload)["batch.max_prefill"]) == 2
    assert first_guess(plan, workload)["batch.max_prefill"] == max(clients, 2)


def test_no_shipped_profile_makes_short_prompts_wait_behind_a_long_one():
    for name in shipped_profiles():
        assert plan_for(profile=name, hardware=None).settings.batch.max_prefill > 1
