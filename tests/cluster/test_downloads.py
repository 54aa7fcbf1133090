"""Each node fetches only the files that hold its own weights. A folder stands in for the hub."""

import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import mlx.core as mx
import pytest

from launcher.checkpoint import describe, fetch_models
from launcher.checkpoint.files import WEIGHTS, read_headers
from launcher.engine.model.loader import load_part
from launcher.hardware.gauge import Reading
from tests.support.cluster import write_cluster
from tests.support.plans import plan_for

COMMIT = "b" * 40
SHARDS = [f"model-0000{number}-of-00004.safetensors" for number in (1, 2, 3, 4)]


@pytest.fixture
def published(tiny, tmp_path):
    """A model with one layer to a file. Its experts are separate tensors, which mlx-lm stacks."""
    folder = shutil.copytree(tiny("moe", num_hidden_layers=4), tmp_path / "published")
    shards = [{} for _ in SHARDS]
    for key, array in mx.load(str(folder / "model.safetensors")).items():
        if "layers" in key:
            shard = shards[int(key.split(".")[2])]
        else:
            shard = shards[0 if "embed" in key else -1]
        if "switch_mlp" in key:
            for index, expert in enumerate(array[:4]):
                shard[key.replace("switch_mlp", f"experts.{index}")] = expert
        else:
            shard[key] = array
    for name, tensors in zip(SHARDS, shards, strict=True):
        mx.save_safetensors(str(folder / name), tensors)
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """Serve `published` as the hub model "tests/split", and return its local snapshot folder."""
    root = tmp_path / "hub" / "models--tests--split"
    snapshot = root / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(COMMIT)
    from_cache = huggingface_hub.snapshot_download
    names = [path.name for path in published.iterdir()]

    def download(name, allow_patterns, revision=None, local_files_only=False):
        for file in () if local_files_only else names:
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                shutil.copy(published / file, snapshot)
        return from_cache(name, allow_patterns=allow_patterns, local_files_only=True)

    def metadata(_, file, revision):
        headers = read_headers(published / file).items()
        return SimpleNamespace(
            tensors={
                key: SimpleNamespace(dtype=dtype, shape=shape) for key, (dtype, shape) in headers
            }
        )

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(root.parent))
    for name, stand_in in {
        "snapshot_download": download,
        "list_repo_files": lambda _, revision: names,
        "hf_hub_download": lambda _, file, revision: shutil.copy(published / file, snapshot),
        "parse_safetensors_file_metadata": metadata,
    }.items():
        monkeypatch.setattr(huggingface_hub, name, stand_in)
    return snapshot


@pytest.mark.parametrize(("rank", "node_files"), [(0, SHARDS[2:]), (1, SHARDS[:2])])
def test_a_node_downloads_its_own_files_and_starts_again_without_the_hub(
    hub, published, tmp_path, rank, node_files
):
    profile = write_cluster(tmp_path, "tests/split", (1, 1))
    plan = plan_for(None, {"cluster.rank": rank}, profile=profile)
    assert not any(hub.glob(WEIGHTS))
    assert fetch_models(plan.settings, plan.fit.model_spec.files) == [hub]
    assert sorted(path.name for path in hub.glob(WEIGHTS)) == node_files

    all_shards = describe(str(published)).shards
    expected = mx.load(str(published / node_files[0]))[
        f"model.layers.{2 - 2 * rank}.mlp.gate.weight"
    ]
    mx.eval(expected)
    shutil.rmtree(published)
    assert describe("tests/split").shards.keys() == all_shards.keys()
    assert fetch_models(plan.settings, plan.fit.model_spec.files) == [hub]
    stage, _ = load_part(hub, plan.fit.model_spec, plan.settings, lambda: Reading(None, None))
    assert mx.array_equal(stage.layers[0].mlp.gate.weight, expected)
