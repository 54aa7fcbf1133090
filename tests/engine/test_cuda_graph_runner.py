"""An engine that replays graphs to decode and verify drafts, against one on MLX's operations."""

import mlx.core as mx
import numpy as np
import pytest

from launcher.engine.backends.cuda import graph_runner
from launcher.engine.backends.cuda.graph import driver, elementwise
from launcher.engine.backends.cuda.graph_runner import padded_batch_size
from launcher.engine.protocol.request import Request
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from tests.engine.test_start import reloaded
from tests.support.cuda import assert_same_distributions, device, forced_token_params  # noqa: F401
from tests.support.models import JAMBA
from tests.support.plans import plan_for, run, start, with_kernels

PARAMS = forced_token_params()  # so that rounding cannot change a token


@pytest.fixture
def model(tiny):
    return tiny("dense", dtype="bfloat16", head_dim=64, num_hidden_layers=1)


def started(model, overrides, **fast):
    plan = plan_for(model, {"model.dtype": "bfloat16", "batch.prefill_step": 16, **overrides})
    return start(with_kernels(plan, **fast))


def graphs_launched_for(engine, model, requests, monkeypatch):
    """Run the requests, check their outputs, and return the graph of each launch.

    The test fails if a graph is captured meanwhile.
    """
    expected = run(start(plan_for(model, {"model.dtype": "bfloat16"}))[0], requests)
    launched = []
    launch = driver.Graph.launch
    monkeypatch.setattr(
        driver.Graph, "launch", lambda graph: (launched.append(graph), launch(graph))
    )
    monkeypatch.setattr(driver.Graph, "__init__", lambda *_: pytest.fail("a graph was built late"))
    for actual, reference in zip(run(engine, requests).values(), expected.values(), strict=True):
        assert_same_distributions(actual, reference)
    return launched


@pytest.mark.cuda
def test_every_batch_size_is_ready_at_the_start(model, monkeypatch):
    engine, engine_info = started(model, {"batch.parallel": 5})
    assert engine_info.settings["fast.fused_blocks"]
    requests = [Request(n, [n + 1] * (2 + n % 2), 3 + n, PARAMS) for n in range(5)]
    assert len(set(graphs_launched_for(engine, model, requests, monkeypatch))) == 5


@pytest.mark.cuda
def test_a_pass_that_is_set_up_ahead_of_its_tokens_gives_the_same_logits(model):
    engine, _ = started(model, {"batch.parallel": 6})
    runner = engine.executor.runner
    blocks = engine.scheduler.blocks
    tokens = np.arange(3, 8, dtype=np.uint32)  # five sequences, in a graph for six
    scheduled = [
        ScheduledSeq([int(token)], 0, blocks.extend(blocks.empty, 1, 1, 1), True)
        for token in tokens
    ]
    runner.apply(blocks.take_changes())
    early = runner.ahead(scheduled, mx.zeros(5, mx.uint32))(tokens)
    assert mx.array_equal(early, runner.forward(scheduled).logits)
    assert not mx.array_equal(early[0], early[1])


def test_drafting_and_verification_are_replayed(model, monkeypatch):
    overrides = {"batch.parallel": 1, "model.draft": str(model), "model.draft_tokens": 2}
    engine, _ = started(model, overrides | {"model.lookup_tokens": 0})
    engine.scheduler.spec_scheduler.ignore_times()
    monkeypatch.setattr(engine.executor.runner, "_run", lambda *_: pytest.fail("not replayed"))
    requests = [Request(0, [1], 7, PARAMS)]
    assert len(set(graphs_launched_for(engine, model, requests, monkeypatch))) >= 3


@pytest.mark.cuda
def test_a_graph_is_cut_around_a_layer_without_a_kernel(tiny, monkeypatch):
    """Sequences join and leave, so the layer's batch changes while the graph stays the same."""
    monkeypatch.setattr(graph_runner, "padded_batch_size", lambda _: 3)  # one graph to compile
    model = tiny(**JAMBA, dtype="bfloat16")
    engine, engine_info = started(model, {"batch.parallel": 3, "model.lookup_tokens": 0})
    assert engine_info.settings["fast.fused_blocks"] and not engine_info.warnings
    requests = [Request(n, [n + 1] * (2 + n), 3 + n, PARAMS) for n in range(4)]
    launched = graphs_launched_for(engine, model, requests, monkeypatch)
    before, after = dict.fromkeys(launched)
    assert launched == [before, after] * (len(launched) // 2)


@pytest.mark.cuda
def test_a_wrong_graph_is_found_at_the_start_and_never_used(model, monkeypatch, caplog):
    monkeypatch.setitem(elementwise._TEMPLATES, "Add", "{} - {}")
    engine, engine_info = started(model, {"batch.parallel": 1})
    assert "differ from the plain step's" in caplog.text
    assert not engine_info.settings["fast.fused_blocks"]
    requests = [Request(0, [1, 2, 3], 3, PARAMS)]
    assert not graphs_launched_for(engine, model, requests, monkeypatch)


@pytest.mark.cuda
def test_the_hosts_values_reach_the_device_between_steps(model):
    upload = started(model, {"batch.parallel": 1})[0].executor.runner.graph_runner.upload
    arrays = [np.arange(n, dtype=dtype) for n, dtype in ((5, "f4"), (99, "u2"), (10**6, "u4"))]
    for values, uploaded in zip(arrays, list(map(upload, arrays)), strict=True):
        assert np.array_equal(uploaded, values)


def test_batches_are_padded_to_few_sizes():
    assert sorted({padded_batch_size(n) for n in range(1, 33)}) == [
        1,
        2,
        3,
        4,
        6,
        8,
        12,
        16,
        24,
        32,
    ]
    assert all(n <= padded_batch_size(n) < 1.5 * n for n in range(1, 300))


@pytest.mark.cuda
def test_a_reloaded_engine_captures_each_graph_when_it_is_first_needed(model, monkeypatch):
    settings = {"model.dtype": "bfloat16", "batch.prefill_step": 16, "batch.parallel": 2}
    plan = with_kernels(plan_for(model, settings | {"model.lookup_tokens": 2}))
    first, engine_info = start(plan)
    requests = [Request(n, [n + 1] * 3, 4 + 6 * n, PARAMS) for n in range(2)]
    first.clock = lambda: 0.0
    expected = run(first, requests)

    graphs = []
    build = driver.Graph.__init__
    monkeypatch.setattr(driver.Graph, "__init__", lambda *args: graphs.append(build(*args)))
    engine = reloaded(plan, engine_info, monkeypatch)
    engine.clock = first.clock
    assert len(graphs) == 1
    assert run(engine, requests) == expected
    assert len(graphs) > 2
