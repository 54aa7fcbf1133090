"""A model whose files change after planning is refused, unless it is already loaded."""

import json
import os
import shutil

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from launcher.engine.model import loader
from launcher.engine.model.unchanged import check_unchanged
from launcher.errors import FolderChanged
from launcher.hardware.gauge import Reading
from server.models.served_model import ServedModel
from tests.engine.test_parity import ask, assert_same, prompt
from tests.support.cluster import write_cluster
from tests.support.models import write_tokenizer
from tests.support.plans import engine_for, plan_for, run, start


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture
def no_weight_is_read(monkeypatch):
    monkeypatch.setattr(loader, "_read_weights", lambda *_: pytest.fail("Weights were read."))


def replace_folder(folder, source):
    shutil.rmtree(folder)
    shutil.copytree(source, folder)


def write_adapter(folder, base, seed=0):
    folder.mkdir(exist_ok=True)
    config = {"num_layers": 1, "lora_parameters": {"rank": 2, "scale": 2.0, "dropout": 0.0}}
    model = load_model(base)[0]
    model.freeze()
    linear_to_lora_layers(model, 1, config["lora_parameters"])
    mx.random.seed(seed)
    trained = tree_flatten(model.trainable_parameters())
    tensors = {key: mx.random.normal(array.shape) for key, array in trained}
    mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def copy_weights_but_keep_the_time(folder, tiny):
    status = (folder / "model.safetensors").stat()
    shutil.copy(tiny(seed=1) / "model.safetensors", folder)
    os.utime(folder / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "config.json differs, and 1 more": lambda folder, tiny: replace_folder(
        folder, tiny(num_hidden_layers=4)
    ),
    "model.safetensors differs": copy_weights_but_keep_the_time,
    "tokenizer.json differs": lambda folder, _: write_tokenizer(folder, 300),
    "generation_config.json is new": lambda folder, _: (
        folder / "generation_config.json"
    ).write_text("{}"),
    "chat_template.jinja is gone": lambda folder, _: shutil.rmtree(folder),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_refused(tiny, folder, no_weight_is_read, change):
    plan = plan_for(folder)
    CHANGES[change](folder, tiny)
    with pytest.raises(FolderChanged, match=f"The folder {folder} has changed.*: {change}"):
        start(plan)


def test_a_change_to_one_small_tensor_is_noticed(tiny, folder):
    plan = plan_for(folder)
    weights = mx.load(str(tiny() / "model.safetensors"))
    weights["model.norm.weight"] *= 2
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    with pytest.raises(FolderChanged):
        check_unchanged(folder, plan.fit.model_spec)


def test_a_changed_draft_is_refused_before_the_model_is_read(tiny, folder, no_weight_is_read):
    plan = plan_for(tiny(), {"model.draft": str(folder)})
    replace_folder(folder, tiny(seed=1))
    with pytest.raises(FolderChanged, match=f"{folder} has changed"):
        start(plan)


def test_a_changed_adapter_is_refused(tiny, tmp_path, no_weight_is_read):
    adapter = write_adapter(tmp_path / "adapter", tiny())
    plan = plan_for(tiny(), {"model.adapter": str(adapter)})
    shutil.copy(adapter / "adapters.safetensors", adapter / "0000100_adapters.safetensors")
    check_unchanged(tiny(), plan.fit.model_spec)
    write_adapter(adapter, tiny(), seed=1)
    with pytest.raises(FolderChanged, match=f"{adapter} has changed.*adapters.safetensors differs"):
        start(plan)


@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_a_node_of_a_cluster_refuses_it_too(tiny, folder, tmp_path, no_weight_is_read, split):
    profile = write_cluster(tmp_path, folder, (1, 1))
    plan = plan_for(None, {"cluster.rank": 1, "cluster.split": split}, profile=profile)
    replace_folder(folder, tiny(seed=1))
    with pytest.raises(FolderChanged):
        loader.load_part(folder, plan.fit.model_spec, plan.settings, lambda: Reading(None, None))


def test_the_server_takes_no_tokenizer_from_a_changed_folder(folder):
    model = ServedModel("model", plan_for(folder))
    write_tokenizer(folder, 300)
    with pytest.raises(FolderChanged):
        model._prepare()


@pytest.mark.parametrize("cut_short", [False, True])
def test_a_change_while_the_weights_are_read_is_refused(tiny, folder, cut_short):
    other_weights = (tiny(seed=1) / "model.safetensors").read_bytes()

    def overwrite():
        (folder / "model.safetensors").write_bytes(
            other_weights[:5000] if cut_short else other_weights
        )
        return Reading(None, None)

    plan = plan_for(folder)
    with pytest.raises(FolderChanged):
        loader.load_weights(folder, plan.fit.model_spec, plan.settings, overwrite)


def test_notes_permissions_and_a_restored_file_are_no_change(tiny, folder):
    plan = plan_for(folder)
    (folder / "README.md").write_text("Notes")
    (folder / "results.json").write_text("{}")
    shutil.copy(tiny() / "model.safetensors", folder)
    (folder / "model.safetensors").chmod(0o400)
    (folder / "config.json").write_text((folder / "config.json").read_text())
    check_unchanged(folder, plan.fit.model_spec)


def test_a_loaded_model_outlives_its_files_being_overwritten_in_place(tiny, folder):
    engine = engine_for(folder)
    for path in folder.iterdir():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    request = ask(0, prompt(9), 6)
    assert_same(tiny(), request, run(engine, [request])[0])
