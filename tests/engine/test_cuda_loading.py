"""Weights that go from their files straight to the device are those that MLX would load."""

import os

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from launcher.engine.backends.cuda import tensor_reader
from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.model import loader
from launcher.errors import DoesNotFit, LaunchError
from launcher.hardware.gauge import Reading
from tests.support.cuda import device  # noqa: F401
from tests.support.models import write_joined_experts
from tests.support.plans import plan_for, start, with_kernels

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(tensor_reader, "PIECE_BYTES", 5000)
    monkeypatch.setattr(loader, "_GROUP_BYTES", 50_000)


def load(folder, read_tensors, read_memory=lambda: Reading(None, None), **options):
    plan = plan_for(folder, {"memory.max_wait": 0.01, "model.dtype": "bfloat16"})
    how = plan.fit.model_spec, plan.settings, read_memory, False, read_tensors
    return dict(tree_flatten(loader.load_weights(folder, *how, **options).parameters()))


def count_direct_reads(folder, **options):
    """Check that both ways of loading agree, and return how many of how many were read directly."""
    direct = []

    def read_tensors(groups):
        direct.extend(tensor_reader.read_tensors(groups))
        return direct

    actual = load(folder, read_tensors, **options)
    expected = load(folder, None, **options)
    assert actual.keys() == expected.keys()
    for path, array in expected.items():
        assert actual[path].dtype == array.dtype and mx.array_equal(actual[path], array), path
    return len(direct), len(expected)


@pytest.mark.parametrize("family", ["dense", "sliding", "moe", "hybrid"])
def test_a_converted_model_is_read_directly(tiny, family):
    num_direct, num_weights = count_direct_reads(tiny(family, dtype="bfloat16", bits=4))
    assert num_direct == num_weights


def test_weights_that_are_cast_or_cut_are_left_to_mlx(tiny, tmp_path):
    num_direct, num_weights = count_direct_reads(tiny(dtype="float32", bits=4))
    assert 0 < num_direct < num_weights
    num_direct, num_weights = count_direct_reads(write_joined_experts(tmp_path))
    assert num_direct < num_weights


def test_a_tensor_that_was_changed_in_place_or_already_read_is_not_read_again(tiny):
    def build(folder, shards, _):
        tensors = loader.open_shards(folder, shards)
        model = nn.Module()
        model.shifted, model.source, model.plain = list(tensors.values())[:3]
        model.shifted += 1
        model.doubled = 2 * model.source
        model.tied = model.plain
        return model

    assert count_direct_reads(tiny(dtype="bfloat16"), build=build) == (1, 5)


def test_a_group_is_allocated_only_once_there_is_memory_for_it(tiny):
    folder = tiny(dtype="bfloat16")
    held_bytes = []

    def read_memory():
        held_bytes.append(mx.get_active_memory())
        return Reading(None, None if len(held_bytes) < 3 else 0)

    with pytest.raises(DoesNotFit, match="Loading stopped"):
        load(folder, tensor_reader.read_tensors, read_memory)
    assert 0 < max(held_bytes) - held_bytes[0] < plan_for(folder).fit.weights_bytes / 2


@pytest.mark.parametrize("fault", [lambda *_: 0, lambda *_: os.read(-1, 1)])
def test_a_failed_read_blames_the_disk(tiny, monkeypatch, fault):
    folder = tiny(dtype="bfloat16")
    monkeypatch.setattr(os, "preadv", fault)
    with pytest.raises(LaunchError, match="Check the disk"):
        load(folder, tensor_reader.read_tensors)


def test_a_model_still_loads_where_no_kernel_compiles(tiny, monkeypatch):
    def fail(*_):
        raise RuntimeError("A kernel did not compile")

    monkeypatch.setattr(Kernel, "__call__", fail)
    plan = plan_for(tiny(dtype="bfloat16", bits=4, hidden_size=128, head_dim=64))
    _, engine_info = start(with_kernels(plan, compiled_decode=False))
    assert not engine_info.settings["fast.linear_kernels"]
    assert not engine_info.settings["fast.paged_attention"]
    assert "did not compile" in engine_info.warnings[0]
