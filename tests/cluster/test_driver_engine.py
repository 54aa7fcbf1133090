"""Rank 0's engine on a whole model, with a fake that records what the other ranks are sent."""

from collections import deque
from dataclasses import replace

import pytest

from launcher.engine.core.warmup import warm_up
from launcher.engine.distributed import wire
from launcher.engine.distributed.driver_engine import DriverEngine
from launcher.engine.model.sampling import SamplerOutput
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.settings.sizes import GIB
from tests.engine.test_parity import SMALL_STEPS, ask, assert_same, prompt
from tests.support.plans import engine_for, run, tokens_of

pytestmark = pytest.mark.e2e


class FakeWorkers:
    """A `WorkerGroup` that checks that rank 0 runs the passes in the order it announced them."""

    def __init__(self, runner):
        self.runner = runner
        self.announced = deque()  # passes that rank 0 has yet to run
        self.reported_ceilings = []
        self.passes = []  # whether each one decodes, and how many were then in flight

    def ceilings(self):
        return self.reported_ceilings

    def prepare(self, scheduler_output):
        pass

    def announce(self, scheduled_seqs):
        self.announced.append([(seq.position, seq.block_table) for seq in scheduled_seqs])

    def feed(self, scheduled_seqs):
        assert self.announced.pop() == [(seq.position, seq.block_table) for seq in scheduled_seqs]
        self.announced.append(scheduled_seqs)

    def forward(self, scheduled_seqs, input_ids):
        if scheduled_seqs:
            self.passes.append((scheduled_seqs[0].wants_logits, len(self.announced)))
            assert self.announced.popleft() == scheduled_seqs
        return self.runner.forward(scheduled_seqs, input_ids)


def driver_for(model, batches, **settings):
    plain = engine_for(model, SMALL_STEPS | settings)
    executor = plain.executor
    workers = FakeWorkers(executor.runner)
    executor.distributed_forward = workers.forward
    scheduler = Scheduler(plain.scheduler.config, plain.scheduler.capacity)
    return DriverEngine(scheduler, executor, plain.memory_monitor, workers, batches), workers


@pytest.mark.parametrize("batches", [1, 2, 3])
@pytest.mark.parametrize("family", ["sliding", "hybrid"])
def test_microbatches_fill_the_pipeline_and_the_completions_stay_the_same(tiny, family, batches):
    engine, workers = driver_for(tiny(family), batches)
    run(engine, [ask(0, prompt(300), 1)])
    assert [count for decodes, count in workers.passes if not decodes].count(batches) >= 6

    workers.passes.clear()
    run(engine, [ask(n, prompt(2, n), 20) for n in range(6)])
    assert [count for decodes, count in workers.passes if decodes].count(batches) >= 18 * batches

    shapes = [(70, 14), (1, 30), (250, 12), (2, 9), (41, 6)]  # one of them crosses a page's end
    requests = [ask(n, prompt(length), count) for n, (length, count) in enumerate(shapes)]
    outputs = run(engine, requests, every=3)
    for request in requests:
        assert_same(tiny(family), request, outputs[request.id])
    assert not workers.announced


def test_the_next_pass_is_announced_before_its_tokens_are_read(tiny, monkeypatch):
    engine, workers = driver_for(tiny(), 1)
    read = SamplerOutput.read
    announced = []
    monkeypatch.setattr(
        SamplerOutput, "read", lambda *args: announced.append(len(workers.announced)) or read(*args)
    )
    run(engine, [ask(0, prompt(5), 4)])
    assert announced == [1, 1, 1, 0]


@pytest.mark.parametrize("batches", [1, 2])
def test_a_sequence_that_stops_in_an_announced_pass_leaves_the_right_state(tiny, batches):
    model = tiny("hybrid")
    engine, workers = driver_for(model, batches)
    first = ask(0, prompt(30), 12)
    second = ask(1, prompt(9, 1), 12)
    completion = tokens_of(run(engine_for(model, {}), [first])[0])
    stop = next(token for token in completion[3:] if token not in completion[:3])
    outputs = run(engine, [replace(first, stop_tokens=frozenset([stop])), second])
    until_stop = completion[: completion.index(stop) + 1]
    assert tokens_of(outputs[0]) == until_stop
    assert_same(model, second, outputs[1])
    turn = ask(2, (*first.prompt, *until_stop, *prompt(7)), 5)
    again = run(engine, [turn])[2]
    assert_same(model, turn, again)
    assert again[0].cached_tokens == 32 and not workers.announced


def test_a_warm_up_leaves_nothing_in_flight(tiny):
    engine, workers = driver_for(tiny(), 3)
    warm_up(engine)
    assert len(workers.passes) > 50 and not workers.announced and not engine.busy


def test_another_nodes_pressure_holds_requests_and_its_emergency_empties_the_cache(tiny):
    engine, workers = driver_for(tiny(), 2)
    engine.clock = iter(range(10**12, 10**13)).__next__  # every step polls memory
    run(engine, [ask(0, prompt(40), 2)])
    assert engine.stats().prompt_cache_bytes
    workers.reported_ceilings = [wire.Ceiling(GIB, emergency=True)]
    engine.step()
    assert not engine.stats().prompt_cache_bytes

    workers.reported_ceilings = [wire.Ceiling(0, emergency=False)]
    engine.add(ask(1, prompt(40), 2))
    assert engine.step() == [] and engine.stats().held == {1} and not engine.stats().accepting
    workers.reported_ceilings = [wire.Ceiling(GIB, emergency=False)]
    assert [output.request_id for _ in range(5) for output in engine.step()] == [1, 1]
