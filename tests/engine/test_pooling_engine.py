"""A pooling engine batches texts by length across requests, fairly and inside its memory."""

from collections import Counter
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.engine.scheduling.pooling_scheduler import BatchLimits, PoolingScheduler
from launcher.hardware.gauge import Reading
from launcher.settings.sizes import GIB
from tests.support.plans import plan_for
from tests.support.pooling import drain, pooling_request, start_pooling, vectors_of
from tests.support.pooling_models import EMBEDDERS, write_embedder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def shared_engine(folder):
    return start_pooling(plan_for(folder))[0]


@pytest.fixture
def engine(shared_engine):
    """An engine with an empty queue and fresh counters, on a model that is loaded once."""
    return replace(shared_engine, scheduler=PoolingScheduler(shared_engine.scheduler.limits))


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=30), min_size=1, max_size=4),
    st.sampled_from([16, 256, 4096]),
    st.booleans(),
)
def test_every_text_runs_once_in_a_batch_within_the_limits(requests, max_tokens, rounds_shapes):
    scheduler = PoolingScheduler(BatchLimits(12, max_tokens, 300, rounds_shapes))
    for request_id, lengths in enumerate(requests):
        scheduler.add(pooling_request(request_id, lengths))
    warmed_up = scheduler.limits.shapes(300) if rounds_shapes else None
    scheduled = Counter()
    while job := next((job for job in scheduler.jobs.values() if job.unscheduled), None):
        texts, num_rows, length = scheduler.schedule(job, lambda rows, length: True)
        lengths = [text.length for text in texts]
        assert job in [text.job for text in texts]
        assert len(texts) <= num_rows <= 12
        assert max(lengths) <= length <= 300
        assert num_rows * length <= max_tokens or num_rows == 1
        assert len(texts) * max(lengths) - sum(lengths) <= max_tokens // 8
        assert warmed_up is None or (num_rows, length) in warmed_up
        scheduled.update((text.job.request.id, text.position, text.length) for text in texts)
    assert scheduled == Counter(
        (request_id, position, length)
        for request_id, lengths in enumerate(requests)
        for position, length in enumerate(lengths)
    )


def test_texts_of_similar_length_share_a_step_across_requests(engine):
    for request_id in range(4):
        engine.add(pooling_request(request_id, [60, 5]))
    outputs = drain(engine)
    counts = engine.stats().counts
    assert (counts["pooling_steps"], counts["pooled_texts"], counts["padding_tokens"]) == (2, 8, 0)
    engine.add(pooling_request(4, [5]))
    alone = vectors_of(drain(engine)[0])[0]
    for output in outputs:
        np.testing.assert_allclose(vectors_of(output)[1], alone, atol=1e-6)


def test_a_query_does_not_wait_for_an_indexing_job(engine):
    engine.add(pooling_request(0, [100] * 20, group=0))
    engine.add(pooling_request(1, [100] * 20, group=0))
    engine.step()
    engine.add(pooling_request(2, [5], group=1))
    assert [output.request_id for output in engine.step() + engine.step()] == [2]
    engine.cancel(0)
    engine.cancel(1)
    assert not engine.busy


def test_rounded_shapes_give_the_same_vectors(engine):
    lengths = [3, 17, 20, 21, 70]
    engine.add(pooling_request(0, lengths))
    exact = vectors_of(drain(engine)[0])
    engine.scheduler = PoolingScheduler(replace(engine.scheduler.limits, rounds_shapes=True))
    engine.add(pooling_request(1, lengths))
    np.testing.assert_allclose(vectors_of(drain(engine)[0]), exact, atol=1e-6)


def test_a_request_waits_for_other_programs_memory_and_then_fails(engine):
    now = [0.0]
    available = [0]
    monitor = replace(engine.memory_monitor, read=lambda: Reading(None, available[0]))
    engine = replace(engine, memory_monitor=monitor, clock=lambda: now[0])
    engine.add(pooling_request(0, [5]))
    assert engine.step() == []
    assert engine.stats().held == {0}
    now[0] = 31
    assert engine.step()[0].failure.code == "memory_pressure"
    engine.add(pooling_request(1, [5]))
    engine.step()
    now[0] = 32
    available[0] = 8 * GIB
    assert vectors_of(engine.step()[0]).shape == (1, 64)


def test_a_failed_or_infinite_step_fails_only_its_requests(engine, monkeypatch):
    forward = engine.runner.forward

    def faulty(batch):
        if batch.tokens.shape[1] == 100:
            raise RuntimeError("broken")
        return forward(batch) * np.where(batch.lengths == 6, np.float32("nan"), 1)[:, None]

    monkeypatch.setattr(engine.runner, "forward", faulty)
    for request_id, lengths in enumerate([[100, 50], [5, 6], [5]]):
        engine.add(pooling_request(request_id, lengths))
    outputs = {output.request_id: output for output in drain(engine)}
    assert "broken" in outputs[0].failure.message
    assert "--dtype" in outputs[1].failure.message
    assert np.isfinite(vectors_of(outputs[2])).all()


@pytest.mark.e2e
@pytest.mark.parametrize("family", EMBEDDERS)
def test_a_step_stays_inside_its_estimate(tmp_path, family):
    plan = plan_for(write_embedder(tmp_path, family), {"batch.prefill_step": 2048})
    engine, _ = start_pooling(plan)
    for lengths in ([800, 790], [16] * 128):
        mx.reset_peak_memory()
        engine.add(pooling_request(0, lengths, dimensions=8))
        assert len(drain(engine)) == 1
        peak_bytes = mx.get_peak_memory() - mx.get_active_memory()
        assert peak_bytes <= plan.fit.costs.step_bytes(len(lengths) * lengths[0], lengths[0])
