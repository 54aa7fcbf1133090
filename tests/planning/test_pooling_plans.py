"""A model's task, pooling and length come from its own files, and nothing is guessed."""

import json
import shutil

import pytest

from launcher import LaunchError, explain
from launcher.checkpoint import describe, fetch
from launcher.engine.model.unchanged import check_unchanged
from launcher.engine.sizing.measure import size_model
from tests.support.hub import NAME, MockHub, in_process
from tests.support.plans import plan_for
from tests.support.pooling_models import write_embedder, write_json, write_modules, write_reranker


def described(folder, overrides=None, **options):
    return explain(plan_for(folder, overrides, **options))["model"]


def test_explain_shows_the_task_and_what_follows_the_transformer(tmp_path):
    plan = plan_for(write_embedder(tmp_path, "gemma"))
    model = explain(plan)["model"]
    assert (model["task"], model["max_context"], model["cache_bytes"]) == ("embed", 800, 0)
    assert model["pooling"] == {
        "dimensions": 48,
        "steps": ["mean pooling", "dense 128", "dense 48", "normalized"],
        "prompts": {"query": "query: ", "document": "passage: "},
        "default_prompt": "",
    }
    assert [line.name for line in plan.model.ledger] == [
        "runtime overhead",
        "request intake",
        "request queue",
        "weights",
        "prefill activations",
        "buffer cache",
    ]
    assert not plan.settings.prompt_cache.enabled


@pytest.mark.parametrize("family", ["gemma", "qwen3"])
def test_the_configs_alone_give_the_same_size_as_the_weights(tmp_path, family):
    with_weights = described(write_embedder(tmp_path / "whole", family, dtype="float32"))
    ignored = shutil.ignore_patterns("*.safetensors")
    configs = shutil.copytree(tmp_path / "whole", tmp_path / "configs", ignore=ignored)
    assert described(configs)["weights_bytes"] == with_weights["weights_bytes"]


def test_the_length_is_the_stated_one_within_the_models_positions(tmp_path):
    folder = write_embedder(tmp_path, "xlm-r", max_position_embeddings=514)
    assert described(folder)["max_context"] == 512
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 128})
    assert described(folder)["max_context"] == 128


def test_a_long_text_takes_memory_in_proportion_to_its_length(tmp_path):
    costs = plan_for(write_embedder(tmp_path)).fit.costs
    assert costs.request_bytes(8192, 256, requests=64) <= 8 * costs.request_bytes(1024, 256)


def test_a_causal_model_generates_unless_it_is_told_to_rerank(tmp_path):
    folder = write_reranker(tmp_path, "qwen3")
    assert described(folder)["task"] == "generate"
    assert described(folder, {"model.task": "rerank"})["task"] == "rerank"


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "modules.json").unlink(), "does not say how to pool"),
        (lambda folder: (folder / "modules.json").write_text("{"), "not a list of modules"),
        (lambda folder: shutil.rmtree(folder / "1_Pooling"), "lacks 1_Pooling/config.json"),
        (lambda folder: write_json(folder / "1_Pooling/config.json", {}), "pooling modes"),
        (
            lambda folder: write_modules(folder, ["Transformer", "Pooling", "LayerNorm"]),
            "the modules Transformer, Pooling, LayerNorm",
        ),
        (lambda folder: change_config(folder, position_embedding_type="alibi"), "alibi"),
        (lambda folder: change_config(folder, auto_map={"AutoModel": "x"}), "code of its own"),
        (lambda folder: change_config(folder, model_type="mpnet"), "supported families are"),
        (lambda folder: change_config(folder, num_hidden_layers=4), "no tensor for"),
    ],
)
def test_a_folder_that_would_need_a_guess_is_refused(tmp_path, damage, message):
    damage(write_embedder(tmp_path))
    with pytest.raises(LaunchError, match=message):
        plan_for(tmp_path)


def test_a_task_or_a_setting_that_the_model_cannot_serve_is_refused(tmp_path):
    embedder = write_embedder(tmp_path / "embedder")
    with pytest.raises(LaunchError, match=r"cannot rerank\. Use --task embed"):
        plan_for(embedder, {"model.task": "rerank"})
    with pytest.raises(LaunchError, match=r"model\.adapter: the model's task is embed"):
        plan_for(embedder, {"model.adapter": str(tmp_path)})
    sentiment = write_reranker(tmp_path / "sentiment", id2label={"0": "bad", "1": "good"})
    with pytest.raises(LaunchError, match="no classifier with one label"):
        plan_for(sentiment)


def test_a_model_on_the_hub_is_planned_without_its_weights_and_then_fetched_whole(
    tmp_path, monkeypatch
):
    folder = write_embedder(tmp_path / "model", "gemma")
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    with in_process(MockHub(files), tmp_path, monkeypatch):
        (model_spec,) = size_model(NAME, [None], None, None, False)
        assert not list(describe(NAME).folder.rglob("*.safetensors"))
        downloaded = fetch(NAME)
    local_spec = plan_for(folder).fit.model_spec
    assert model_spec.pooling == local_spec.pooling
    assert model_spec.weights_bytes == local_spec.weights_bytes
    assert (downloaded / "3_Dense/model.safetensors").exists()
    check_unchanged(downloaded, model_spec)
