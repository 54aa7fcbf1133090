"""Untidy model folders. Each must generate the tokens that mlx-lm does for the clean one."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import mlx.core as mx
import pytest

from launcher.checkpoint import describe, fetch_models
from launcher.checkpoint.files import INDEX, missing_shards, read_headers
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.core.startup import start_engine
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Request
from launcher.errors import LaunchError
from launcher.hardware.gauge import Reading
from launcher.text.conversation import Conversation, Message
from launcher.text.processor import Processor
from tests.engine.test_parity import prompt, reference
from tests.support.models import END
from tests.support.plans import plan_for, run, tokens_of

HELLO = Conversation([Message("user", "Hello")])
STALE_INDEX = {"weight_map": {"lm_head.weight": "model-00005-of-00005.safetensors"}}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture
def cache_as(tmp_path, monkeypatch):
    """cache_as(name, folder) lays a folder out as the hub's client caches it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def lay_out(name, folder):
        root = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        commit = "a" * 40
        (root / "refs").mkdir(parents=True)
        (root / "refs" / "main").write_text(commit)
        snapshot = root / "snapshots" / commit
        snapshot.mkdir(parents=True)
        for path in folder.iterdir():
            (snapshot / path.name).symlink_to(path)
        return name

    return lay_out


def shard(folder, index=None):
    """Split the folder's weights into three shards, write an index, and return their paths."""
    weights = mx.load(str(folder / "model.safetensors"))
    names = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    where = {key: names[number % 3] for number, key in enumerate(sorted(weights))}
    for name in names:
        mx.save_safetensors(
            str(folder / name), {key: weights[key] for key in where if where[key] == name}
        )
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps(index or {"weight_map": where}))
    return [folder / name for name in names]


def edit(path, **changes):
    """Set keys in a JSON file, creating it if needed."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def assert_generates_as(name, plain):
    """Assert that the model `name` generates what mlx-lm does for `plain`. Return its processor."""
    plan = plan_for(name)
    assert plan.fit.model_spec.weights_bytes == plan_for(plain).fit.model_spec.weights_bytes
    folders = fetch_models(plan.settings)
    config = EngineConfig.from_plan(plan)
    prepare_process(config)
    engine, _ = start_engine(config, folders, lambda: Reading(None, None))
    outputs = run(engine, [Request(0, prompt(9), 6)])
    assert tokens_of(outputs[0]) == reference(plain, prompt(9), 6)[0]
    return Processor(folders[0], plan.fit.model_spec, False)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_cached_model_whose_index_names_shards_that_never_existed(
    tiny, folder, cache_as, sharded
):
    if sharded:
        shard(folder)
    (folder / INDEX).write_text(json.dumps(STALE_INDEX))
    assert_generates_as(cache_as(f"tests/stale-{sharded}", folder), tiny())


def test_a_repository_is_described_by_the_files_that_it_has(folder, cache_as, monkeypatch):
    shard(folder, STALE_INDEX)
    mx.save_safetensors(str(folder / "adapters.safetensors"), {"x.lora_a": mx.zeros(4)})

    def metadata(_, file, revision):
        headers = read_headers(folder / file).items()
        return SimpleNamespace(
            tensors={
                key: SimpleNamespace(dtype=dtype, shape=shape) for key, (dtype, shape) in headers
            }
        )

    names = [path.name for path in folder.iterdir()] + ["model/original.safetensors"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _, revision: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, revision: folder / file)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", metadata)
    assert describe("tests/remote") == describe(str(folder))
    names[:] = ["config.json", "pytorch_model.bin", "onnx/model.onnx"]
    assert describe("tests/remote").unreadable == "pytorch_model.bin"
    names[:] = ["README.md", "model-Q4_K_M.gguf"]
    with pytest.raises(LaunchError, match=r"tests/remote is in the GGUF format.*mlx-community"):
        describe("tests/remote")


@pytest.mark.parametrize("name", ["adapters.safetensors", "model_lora.safetensors"])
def test_a_stray_file_beside_the_weights(tiny, folder, name):
    stray = {"model.layers.1.mlp.up_proj.lora_a": mx.zeros((64, 4))}
    mx.save_safetensors(str(folder / name), stray)
    (folder / "consolidated.safetensors").write_text("never opened")
    (folder / "model.gguf").touch()
    assert_generates_as(folder, tiny())


@pytest.mark.parametrize("name", ["llama [4-bit]", "llama*"])
def test_a_folder_name_that_looks_like_a_glob(tiny, folder, name):
    shutil.copytree(tiny(hidden_size=32), folder.with_name("llama, another"))
    assert_generates_as(folder.rename(folder.with_name(name)), tiny())


def test_a_template_in_the_processors_file_serves_when_there_is_no_other(tiny, folder):
    def tokens(model_folder):
        processor = Processor(model_folder, plan_for(tiny()).fit.model_spec, False)
        return processor.encode_chat(HELLO, 100).tokens, processor.capabilities.tool_format

    edit(folder / "chat_template.json", chat_template="another")
    assert tokens(folder) == tokens(tiny())
    edit(folder / "chat_template.json", chat_template=(folder / "chat_template.jinja").read_text())
    (folder / "chat_template.jinja").unlink()
    assert tokens(folder) == tokens(tiny())


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.json"])
def test_a_damaged_file_that_mlx_lm_does_without(tiny, folder, caplog, name):
    (folder / "chat_template.jinja").unlink()
    (folder / name).write_text('{"temperature": 0.7,}')
    assert Processor(folder, plan_for(tiny()).fit.model_spec, False).stop_tokens == {END}
    assert name in caplog.text and "ignored" in caplog.text


@pytest.mark.parametrize(
    ("config", "generation"),
    [
        ({"eos_token_id": [300, 301]}, 302),
        ({"eos_token_id": 302}, [300, 301]),
        ({"eos_token_id": None, "text_config": {"eos_token_id": [300, 301]}}, [302, None]),
    ],
)
def test_the_eos_ids_of_every_file_are_stop_tokens(tiny, folder, config, generation):
    edit(folder / "config.json", **config)
    edit(folder / "generation_config.json", eos_token_id=generation)
    assert Processor(folder, plan_for(tiny()).fit.model_spec, False).stop_tokens == {
        300,
        301,
        302,
        END,
    }


@pytest.mark.parametrize("index", [None, STALE_INDEX, {"weight_map": 7}])
def test_a_missing_shard_is_named(folder, cache_as, index):
    shard(folder, index)[1].unlink()
    for name in (folder, cache_as("tests/broken-off", folder)):
        with pytest.raises(LaunchError, match=r"lacks model-00002-of-00003\.safetensors\. Fetch"):
            plan_for(name)


def test_a_shard_that_the_model_does_not_need_may_be_missing(tiny, folder, cache_as):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    assert_generates_as(cache_as("tests/without-vision", folder), tiny())


def test_shards_may_count_from_zero():
    names = [f"model-0000{number}-of-00002.safetensors" for number in range(3)]
    assert missing_shards(names, {}) == missing_shards(names[:2], {}) == []
    assert missing_shards(names[::2], {}) == names[1:2]


def test_a_shard_that_is_cut_short_is_named(folder):
    path = shard(folder)[2]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(LaunchError, match=f"{path.name} is cut short"):
        plan_for(folder)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "weights.00.safetensors"])
def test_weights_that_mlx_lm_does_not_read_are_named_in_the_plan(tiny, folder, name):
    (folder / "model.safetensors").rename(folder / name)
    for plan in (plan_for(folder), plan_for(tiny(), {"model.draft": str(folder)})):
        with pytest.raises(LaunchError, match=f"{folder} keeps its weights in {name}"):
            plan.check_runs()


@pytest.mark.parametrize("family", ["dense", "moe", "sliding"])
def test_a_folder_without_a_tokenizer_is_refused(tiny, tmp_path, family):
    shutil.copy(tiny(family) / "config.json", tmp_path)
    with pytest.raises(LaunchError, match=r"has no tokenizer\.json"):
        Processor(tmp_path, plan_for(tiny(family)).fit.model_spec, False)


def test_gguf_is_named_as_a_file_a_folder_or_a_cached_repository(tmp_path, cache_as):
    folder = tmp_path / "quantized"
    folder.mkdir()
    (folder / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for name in (folder / "model-Q4_K_M.gguf", folder, cache_as("tests/gguf", folder)):
        with pytest.raises(LaunchError, match=f"{Path(name).name} is in the GGUF format"):
            plan_for(name)
