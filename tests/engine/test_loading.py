"""How loading treats the page cache and low memory, and the errors that it gives."""

import os
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from launcher.engine.core import startup
from launcher.engine.model import loader
from launcher.engine.protocol.config import EngineConfig
from launcher.errors import DoesNotFit, LaunchError
from launcher.hardware.gauge import Reading
from tests.support.models import write_joined_experts
from tests.support.plans import MACHINE, plan_for


def load(folder, reading=None, **overrides):
    plan = plan_for(folder, overrides)
    reading = reading or Reading(None, None)
    return loader.load_weights(folder, plan.fit.model_spec, plan.settings, lambda: reading)


@pytest.mark.linux
@pytest.mark.parametrize(
    ("family", "shared", "drops"),
    [
        ("gb10", True, True),
        ("strix-halo", True, True),
        ("cuda", False, False),
        ("cpu", True, False),
    ],
)
def test_pages_are_dropped_where_a_gpu_shares_the_pool(tiny, monkeypatch, family, shared, drops):
    dropped = []

    def advise(descriptor, offset, length, advice):
        assert (offset, length, advice) == (0, 0, os.POSIX_FADV_DONTNEED)
        dropped.append(os.readlink(f"/proc/self/fd/{descriptor}"))

    monkeypatch.setattr(os, "posix_fadvise", advise)
    monkeypatch.setattr(loader, "_DROP_PAGES_EVERY_BYTES", 100_000)
    folders = [tiny(), tiny(seed=1)]
    plan = plan_for(folders[0], {"model.draft": str(folders[1])})
    plan = replace(plan, hardware=replace(MACHINE, family=family, shared=shared))
    startup.load_runners(EngineConfig.from_plan(plan), folders, lambda: Reading(None, None))
    for folder in folders:
        count = dropped.count(str(folder.resolve() / "model.safetensors"))
        assert count > 1 if drops else count == 0  # also in the middle of a large file


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (
            RuntimeError("cudaMallocManaged(&data, size) failed: out of memory"),
            DoesNotFit,
            "ran out",
        ),
        (RuntimeError("[malloc] Unable to allocate 4096 bytes."), DoesNotFit, "ran out"),
        (RuntimeError("[metal::malloc] Resource limit (499000) exceeded."), DoesNotFit, "ran out"),
        (MemoryError("std::bad_alloc"), DoesNotFit, "ran out"),
        (RuntimeError("an illegal memory access"), LaunchError, "illegal memory access.$"),
        (RuntimeError("[read] Unable to read from file."), LaunchError, "Check the disk"),
    ],
)
def test_a_failed_load_names_its_cause(tiny, monkeypatch, error, kind, words):
    def fail(*_):
        raise error

    monkeypatch.setattr(loader, "_read_weights", fail)
    with pytest.raises(LaunchError, match=words) as raised:
        load(tiny())
    assert raised.type is kind


def test_a_mac_loads_at_the_warning_level_but_not_at_the_critical_one(tiny):
    no_wait = {"memory.max_wait": 0.01}
    assert load(tiny(), Reading(None, 0, pressure="warning"), **no_wait).layers
    with pytest.raises(DoesNotFit, match="Loading stopped"):
        load(tiny(), Reading(None, 0, pressure="critical"), **no_wait)


def test_weights_that_mlx_lm_slices_are_made_contiguous_within_the_planned_memory(tmp_path):
    folder = write_joined_experts(tmp_path)
    model_spec = plan_for(folder).fit.model_spec
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    model = load(folder)
    assert all(memoryview(array).c_contiguous for _, array in tree_flatten(model.parameters()))
    assert mx.get_active_memory() - before < 1.01 * model_spec.weights_bytes
    assert mx.get_peak_memory() - before < 1.01 * (model_spec.weights_bytes + model_spec.load_bytes)
