"""A poll takes a reading from another thread only when that is as good as a new one."""

import threading

import pytest

from launcher.engine.core.allocator import Allocator
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.scheduling import read_ahead
from launcher.engine.scheduling.memory_monitor import MemoryMonitor
from launcher.hardware.gauge import Reading
from tests.support.plans import plan_for

AHEAD = Reading(1000, 500)
NEW = Reading(2000, 400)


@pytest.fixture(autouse=True)
def timers(monkeypatch):
    """Collect the timers' work, for the test to run."""
    due = []

    def note(timer):
        due.append(lambda: timer.function(*timer.args))

    monkeypatch.setattr(threading.Timer, "start", note)
    return due


def poll_after_sample(timers, mlx_bytes, age=0.02, sampled_mlx_bytes=(100, 100)):
    times = iter([0, age])
    reader = read_ahead.ReadAhead(iter(sampled_mlx_bytes).__next__, times.__next__)
    reader.take(lambda: AHEAD, 100)
    timers.pop()()
    return reader, reader.take(lambda: NEW, mlx_bytes)


def test_a_recent_sample_is_used_once(timers):
    reader, reading = poll_after_sample(timers, 100)
    assert reading == AHEAD
    assert reader.take(lambda: NEW, 100) == NEW


def test_what_mlx_allocated_during_or_after_the_sample_is_added(timers):
    assert poll_after_sample(timers, 130)[1] == Reading(1030, 470)
    assert poll_after_sample(timers, 130, sampled_mlx_bytes=(100, 130))[1] == Reading(1030, 470)


def test_an_old_sample_or_one_from_before_mlx_freed_memory_is_not_used(timers):
    assert poll_after_sample(timers, 100, age=0.1)[1] == NEW
    assert poll_after_sample(timers, 99)[1] == NEW


def test_a_sample_that_a_poll_has_overtaken_is_not_used(timers):
    reader = read_ahead.ReadAhead(lambda: 100, lambda: 0)
    reader.take(lambda: AHEAD, 100)
    reader.take(lambda: NEW, 100)
    timers[0]()
    assert reader.take(lambda: NEW, 100) == NEW


@pytest.mark.parametrize(("profile", "reads_ahead"), [("cuda", True), ("cpu", False)])
def test_only_a_slow_gauge_is_read_ahead(tiny, timers, monkeypatch, profile, reads_ahead):
    for limit in ("memory", "cache"):
        monkeypatch.setattr(f"mlx.core.set_{limit}_limit", lambda size: size)
    config = EngineConfig.from_plan(plan_for(tiny(), profile=profile, hardware=None))
    for name, value in config.mlx_environ.items():
        monkeypatch.setenv(name, value)
    Allocator(config).check_memory(MemoryMonitor.of(config, lambda: NEW))
    assert bool(timers) == reads_ahead
