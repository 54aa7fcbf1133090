"""Rank 0's engine on a whole model, with a note of what the other ranks would be doing."""

from collections import deque
from dataclasses import replace

import pytest

from launcher.engine.core.warmup import warm_up
from launcher.engine.distributed import wire
from launcher.engine.distributed.driver_engine import DriverEngine
from launcher.engine.sample.sampler import SamplerOutput
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.settings.sizes import GIB
from tests.engine.test_parity import SMALL_STEPS, ask, assert_same, prompt
from tests.support.plans import engine_for, run, tokens_of

pytestmark = pytest.mark.e2e


class Others:
    def __init__(self, runner):
        self.runner, self.ahead, self.told = runner, deque(), []
        self.passes = []  # whether each one decodes, and how many were then in flight

    def ceilings(self):
        return self.told

    def prepare(self, step):
        pass

    def announce(self, work):
        self.ahead.append([(each.position, each.block_table) for each in work])

    def feed(self, work):
        assert self.ahead.pop() == [(each.position, each.block_table) for each in work]
        self.ahead.append(work)

    def forward(self, work, fed):
        if work:
            self.passes.append((work[0].wants_logits, len(self.ahead)))
            assert self.ahead.popleft() == work
        return self.runner.forward(work, fed)


def leader(model, batches, **settings):
    plain = engine_for(model, SMALL_STEPS | settings)
    executor, others = plain.executor, Others(plain.executor.runner)
    executor.distributed_forward = others.forward
    scheduler = Scheduler(plain.scheduler.config, plain.scheduler.capacity)
    return DriverEngine(
        scheduler, executor, plain.memory_monitor, False, peers=others, batches=batches
    ), others


@pytest.mark.parametrize("batches", [1, 2, 3])
@pytest.mark.parametrize("family", ["sliding", "hybrid"])
def test_so_many_batches_are_in_flight_and_the_answers_stay_the_same(tiny, family, batches):
    engine, others = leader(tiny(family), batches)
    run(engine, [ask(0, prompt(300), 1)])
    assert [count for decodes, count in others.passes if not decodes].count(batches) >= 6

    others.passes.clear()
    run(engine, [ask(n, prompt(2, n), 20) for n in range(6)])
    assert [count for decodes, count in others.passes if decodes].count(batches) >= 18 * batches

    shapes = [(70, 14), (1, 30), (250, 12), (2, 9), (41, 6)]  # one of them crosses a page's end
    requests = [ask(n, prompt(length), count) for n, (length, count) in enumerate(shapes)]
    outputs = run(engine, requests, every=3)
    for request in requests:
        assert_same(tiny(family), request, outputs[request.id])
    assert not others.ahead


def test_the_next_round_is_announced_before_its_tokens_are_read(tiny, monkeypatch):
    (engine, others), read, announced = leader(tiny(), 1), SamplerOutput.read, []
    monkeypatch.setattr(
        SamplerOutput, "read", lambda *a: announced.append(len(others.ahead)) or read(*a)
    )
    run(engine, [ask(0, prompt(5), 4)])
    assert announced == [1, 1, 1, 0]


@pytest.mark.parametrize("batches", [1, 2])
def test_a_row_that_stops_in_an_announced_round_leaves_the_right_state(tiny, batches):
    model, (engine, others) = tiny("hybrid"), leader(tiny("hybrid"), batches)
    first, beside = ask(0, prompt(30), 12), ask(1, prompt(9, 1), 12)
    answer = tokens_of(run(engine_for(model, {}), [first])[0])
    stop = next(token for token in answer[3:] if token not in answer[:3])
    outputs = run(engine, [replace(first, stop_tokens=frozenset([stop])), beside])
    said = answer[: answer.index(stop) + 1]
    assert tokens_of(outputs[0]) == said
    assert_same(model, beside, outputs[1])
    turn = ask(2, (*first.prompt, *said, *prompt(7)), 5)
    assert_same(model, turn, again := run(engine, [turn])[2])
    assert again[0].cached_tokens == 32 and not others.ahead


def test_a_warm_up_leaves_nothing_in_flight(tiny):
    engine, others = leader(tiny(), 3)
    warm_up(engine)
    assert len(others.passes) > 50 and not others.ahead and not engine.busy


def test_another_nodes_pressure_holds_requests_and_its_emergency_empties_the_cache(tiny):
    engine, others = leader(tiny(), 2)
    engine.clock = iter(range(10**12, 10**13)).__next__  # every step reads the machines
    run(engine, [ask(0, prompt(40), 2)])
    assert engine.stats().prompt_cache_bytes
    others.told = [wire.Ceiling(GIB, emergency=True)]
    engine.step()
    assert not engine.stats().prompt_cache_bytes

    others.told = [wire.Ceiling(0, emergency=False)]
    engine.add(ask(1, prompt(40), 2))
    assert engine.step() == [] and engine.stats().held == {1} and not engine.stats().accepting
    others.told = [wire.Ceiling(GIB, emergency=False)]
    assert [output.request_id for _ in range(5) for output in engine.step()] == [1, 1]
