"""An engine whose decode steps and draft checks are graphs, against one on MLX's own operations."""

import mlx.core as mx
import numpy as np
import pytest

from launcher.engine.backends.cuda.graph import driver, elementwise
from launcher.engine.backends.cuda.graph_runner import padded_rows
from launcher.engine.protocol.request import Request
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from tests.support.cuda import assert_same_distributions, device, steered  # noqa: F401
from tests.support.plans import plan_for, run, start, with_kernels

OPTIONS = steered()  # so that rounding cannot change a token


@pytest.fixture
def model(tiny):
    return tiny("dense", dtype="bfloat16", head_dim=64, num_hidden_layers=1)


def started(model, overrides, **fast):
    plan = plan_for(model, {"model.dtype": "bfloat16", "batch.prefill_step": 16, **overrides})
    return start(with_kernels(plan, **fast))


def launches_while_answering(engine, model, requests, monkeypatch):
    """The graph of each launch. No graph may be built."""
    expected = run(start(plan_for(model, {"model.dtype": "bfloat16"}))[0], requests)
    launched, launch = [], driver.Graph.launch
    monkeypatch.setattr(driver.Graph, "launch", lambda g: (launched.append(g), launch(g)))
    monkeypatch.setattr(driver.Graph, "__init__", lambda *_: pytest.fail("a graph was built late"))
    for own, plain in zip(run(engine, requests).values(), expected.values(), strict=True):
        assert_same_distributions(own, plain)
    return launched


@pytest.mark.cuda
def test_every_batch_size_is_ready_at_the_start(model, monkeypatch):
    engine, readback = started(model, {"batch.parallel": 5})
    assert readback.settings["fast.fused_blocks"]
    requests = [Request(n, [n + 1] * (2 + n % 2), 3 + n, OPTIONS) for n in range(5)]
    assert len(set(launches_while_answering(engine, model, requests, monkeypatch))) == 5


@pytest.mark.cuda
def test_a_pass_that_is_set_up_ahead_of_its_tokens_gives_the_same_logits(model):
    engine, _ = started(model, {"batch.parallel": 6})
    runner, blocks = engine.executor.runner, engine.scheduler.blocks
    tokens = np.arange(3, 8, dtype=np.uint32)  # five rows, in a graph for six
    work = [ScheduledSeq([int(t)], 0, blocks.extend(blocks.empty, 1, 1, 1), True) for t in tokens]
    runner.apply(blocks.take_changes())
    early = runner.ahead(work, mx.zeros(5, mx.uint32))(tokens)
    assert mx.array_equal(early, runner.forward(work).logits)
    assert not mx.array_equal(early[0], early[1])


def test_a_draft_and_its_check_are_replayed(model, monkeypatch):
    overrides = {"batch.parallel": 1, "model.draft": str(model), "model.draft_tokens": 2}
    engine, _ = started(model, overrides)
    monkeypatch.setattr(engine.executor.runner, "_run", lambda *_: pytest.fail("not replayed"))
    requests = [Request(0, [1], 7, OPTIONS)]
    assert len(set(launches_while_answering(engine, model, requests, monkeypatch))) >= 3


@pytest.mark.cuda
def test_a_wrong_graph_is_found_at_the_start_and_never_answers(model, monkeypatch, caplog):
    monkeypatch.setitem(elementwise._FORMS, "Add", "{} - {}")
    engine, readback = started(model, {"batch.parallel": 1})
    assert "differ from the plain step's" in caplog.text
    assert not readback.settings["fast.fused_blocks"]
    requests = [Request(0, [1, 2, 3], 3, OPTIONS)]
    assert not launches_while_answering(engine, model, requests, monkeypatch)


@pytest.mark.cuda
def test_the_hosts_values_reach_the_device_between_steps(model):
    replay = started(model, {"batch.parallel": 1})[0].executor.runner.graph_runner
    given = [np.arange(n, dtype=kind) for n, kind in ((5, "f4"), (99, "u2"), (10**6, "u4"))]
    for values, uploaded in zip(given, list(map(replay.upload, given)), strict=True):
        assert np.array_equal(uploaded, values)


def test_rows_are_padded_to_few_sizes():
    assert sorted({padded_rows(n) for n in range(1, 33)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert all(n <= padded_rows(n) < 1.5 * n for n in range(1, 300))
