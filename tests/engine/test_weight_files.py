"""Which file each tensor comes from, when a folder holds more than one set of weights."""

import json
import shutil

import mlx.core as mx
import pytest

from launcher.checkpoint import describe, fingerprint
from launcher.checkpoint.files import INDEX
from launcher.errors import LaunchError
from tests.engine.test_folders import STALE_INDEX, assert_generates_as, shard
from tests.support.plans import plan_for

HEAD = "lm_head.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def weights_of(folder):
    return mx.load(str(folder / "model.safetensors"))


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("name", ["model_old", "model (1)", "model-00001-of-00002"])
def test_the_indexed_weights_are_preferred_to_older_ones(tiny, folder, caplog, name):
    write_index(folder, dict.fromkeys(weights_of(folder), "model.safetensors"))
    shutil.copy(tiny(seed=1) / "model.safetensors", folder / f"{name}.safetensors")
    assert_generates_as(folder, tiny())
    assert f"{name}.safetensors is no part of the model" in caplog.text
    assert not describe(str(folder)).missing
    assert fingerprint(str(folder), folder) == fingerprint(str(tiny()), tiny())


def test_indexed_shards_are_preferred_to_an_older_single_file(tiny, folder):
    shard(folder)
    shutil.copy(tiny(seed=1) / "model.safetensors", folder)
    assert_generates_as(folder, tiny())


def test_a_damaged_file_that_the_index_leaves_out_is_ignored(folder):
    write_index(folder, dict.fromkeys(weights_of(folder), "model.safetensors"))
    (folder / "model_partial.safetensors").write_bytes(b"broken off")
    assert list(describe(str(folder)).shards) == ["model.safetensors"]


def test_an_older_set_is_ignored_whole_though_one_shard_repeats_no_name(folder):
    write_index(folder, dict.fromkeys(weights_of(folder), "model.safetensors"))
    mx.save_safetensors(str(folder / "model-00001-of-00002.safetensors"), {HEAD: mx.ones(1)})
    mx.save_safetensors(str(folder / "model-00002-of-00002.safetensors"), {"x.weight": mx.ones(1)})
    assert list(describe(str(folder)).shards) == ["model.safetensors"]


def test_a_needed_shard_that_the_index_leaves_out_is_read(tiny, folder):
    first = shard(folder)[0]
    write_index(folder, dict.fromkeys(mx.load(str(first)), first.name))
    assert_generates_as(folder, tiny())


@pytest.mark.parametrize("indexed", [0, 2])
def test_the_index_decides_between_two_listed_shards(tiny, folder, indexed):
    paths = shard(folder)
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    for number in (0, 2):
        tensors = mx.load(str(paths[number]))
        tensors[HEAD] = weights_of(tiny() if number == indexed else tiny(seed=1))[HEAD]
        mx.eval(tensors)
        mx.save_safetensors(str(paths[number]), tensors)
    write_index(folder, weight_map | {HEAD: paths[indexed].name})
    assert_generates_as(folder, tiny())


@pytest.mark.parametrize("index", [None, json.dumps(STALE_INDEX), "{"])
@pytest.mark.parametrize("role", ["model.name", "model.draft"])
def test_a_tensor_in_two_files_is_refused_when_no_index_decides(tiny, folder, index, role):
    mx.save_safetensors(str(folder / "model_old.safetensors"), {HEAD: weights_of(tiny())[HEAD]})
    if index:
        (folder / INDEX).write_text(index)
    message = f"{HEAD} in both model.safetensors and model_old.safetensors"
    with pytest.raises(LaunchError, match=message):
        plan_for(tiny(), {role: str(folder)})
