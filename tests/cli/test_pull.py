"""`pull`, `list`, `rm` and model.revision, with the hub's real client and a scratch cache."""

import json
import signal
import subprocess
from dataclasses import replace

import mlx.core as mx
import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from launcher import instances
from launcher.checkpoint import converted, fetch, fetch_models, fingerprint
from launcher.checkpoint.files import WEIGHTS
from launcher.checkpoint.hub import saved_headers_path
from launcher.checkpoint.inventory import stored_models
from launcher.cli.main import launch as launch_group
from launcher.cli.pull import pull_model
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.core.startup import start_engine
from launcher.engine.model.convert import convert
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.errors import DoesNotFit, LaunchError, SettingsError
from launcher.hardware.gauge import Reading
from launcher.planner import Planner
from launcher.reports.export import export
from launcher.settings.layers import flag_layer, parse_layer
from launcher.settings.profiles import load_profile
from launcher.settings.sizes import MIB
from tests.support import vision_models
from tests.support.cluster import write_cluster
from tests.support.commands import LAUNCH, environment, eventually, launch, serving
from tests.support.heads import write_head, write_target
from tests.support.hub import NAME, MockHub, files_of, in_process, on_loopback
from tests.support.models import write_model
from tests.support.plans import MACHINE, engine_for, plan_for, run

OLD_COMMIT = "a" * 40


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """A repository whose tag v1 has one layer, and whose main branch has two."""

    def gather(overrides, **_):
        layers = (flag_layer(overrides),)
        return Planner(MACHINE, load_profile("cpu"), layers, {}, size_anew)

    def size_anew(name, dtypes, settings):
        from launcher.engine.sizing.measure import size_model

        return size_model(name, [None], None, None, False, revision=settings.model.revision)

    monkeypatch.setattr(Planner, "gather", gather)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with in_process(MockHub(files_of(tiny())), tmp_path, monkeypatch) as mock:
        mock.tags["v1"] = OLD_COMMIT, files_of(tiny(num_hidden_layers=1))
        yield mock


def invoke(line):
    return CliRunner().invoke(launch_group, line.split())


def weights_in(folder):
    return {
        key: array for path in folder.glob(WEIGHTS) for key, array in mx.load(str(path)).items()
    }


def test_pull_says_that_it_fits_and_then_the_model_needs_no_hub(hub, monkeypatch):
    result = invoke(f"pull {NAME}")
    assert (result.exit_code, result.stdout) == (0, f"{NAME}\n")
    assert "fits" in result.stderr
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files_of(fetch(NAME)) == hub.files
    assert "out of reach" in invoke(f"pull {NAME}").stderr
    (model,) = json.loads(invoke("list --json").stdout)["models"]
    assert (model["name"], model["refs"], model["fits"]) == (NAME, ["main"], True)
    assert model["size_bytes"] == sum(map(len, hub.files.values()))
    assert invoke("list --gpu-memory-utilization-gb 0.1").stdout.endswith("  no\n")


def test_a_model_that_does_not_fit_is_downloaded_only_by_force(hub):
    line = f"pull {NAME} --gpu-memory-utilization-gb 0.1"
    assert isinstance(invoke(line).exception, DoesNotFit)
    assert stored_models() == []
    assert invoke(f"{line} --force").exit_code == 0
    assert [model.is_complete for model in stored_models()] == [True]


def test_pull_leaves_out_the_draft_that_is_configured_for_another_model(hub):
    planner = Planner.gather({"model.name": NAME})
    entries = [("model.name", "tests/other", "file"), ("model.draft", "tests/draft", "file")]
    pull_model(
        replace(planner, layers=(parse_layer("config", entries), *planner.layers)), None, False
    )
    assert [model.name for model in stored_models()] == [NAME]
    assert invoke(f"pull {NAME} --draft-model tests/draft").exit_code == 0
    assert [model.name for model in stored_models()] == ["tests/draft", NAME]


def test_quantized_weights_are_not_quantized_again(hub, tiny):
    assert "4-bit already" in invoke(f"pull {tiny(bits=4)} --bits 3").stderr


def test_a_failed_update_leaves_the_old_commit_in_use(hub):
    old_folder = fetch(NAME)
    hub.commit, hub.files = hub.tags["v1"]
    hub.files = hub.files | {"notes.txt": b"new"}
    del hub.tags["v1"]
    hub.refusal, hub.refused_path = (403, {}), "notes.txt"
    assert isinstance(invoke(f"pull {NAME}").exception, LaunchError)
    assert fetch(NAME) == old_folder
    hub.refusal = None
    assert invoke(f"pull {NAME}").exit_code == 0
    assert fetch(NAME).name == OLD_COMMIT


def test_a_revision_is_sized_downloaded_compared_and_exported(hub):
    plan = plan_for(NAME, {"model.revision": "v1"})
    assert (plan.fit.model_spec.revision, plan.fit.model_spec.caches[0].layers) == (OLD_COMMIT, 1)
    for shards in (["model.safetensors"], ()):  # a cluster's rank fetches shards
        (folder,) = fetch_models(plan.settings, shards)
        assert files_of(folder) == hub.tags["v1"][1]
    assert fingerprint(NAME, folder) != fingerprint(NAME, fetch(NAME))
    assert "--revision v1" in export(plan, "vllm")
    assert "# - model.revision (v1)" in export(plan, "mlx-lm")
    with pytest.raises(LaunchError, match="no such branch, tag or commit"):
        fetch(NAME, "v2")


def test_the_ranks_of_a_cluster_must_agree_on_the_revision(hub, tmp_path):
    hub.tags["v2"] = "b" * 40, hub.files
    profile = write_cluster(tmp_path, NAME, (1, 1))
    plan = plan_for(None, {"model.revision": "v2", "cluster.rank": 1}, profile=profile)
    assert plan.cluster.terms["model.revision"] == "v2"
    assert fetch_models(plan.settings, plan.fit.model_spec.files)[0].name == "b" * 40


@pytest.mark.e2e
def test_the_disk_cache_is_kept_apart_for_each_commit(hub, tmp_path):
    hub.tags["v2"] = "b" * 40, hub.files  # the two commits share every file
    folders = {revision: fetch(NAME, revision) for revision in ("main", "v2")}
    settings = {"prompt_cache.disk": "1GiB", "prompt_cache.dir": str(tmp_path / "prompts")}

    def cached_tokens(revision):
        config = EngineConfig.from_plan(plan_for(NAME, settings | {"model.revision": revision}))
        prepare_process(config)
        engine, _ = start_engine(config, [folders[revision]], lambda: Reading(None, None))
        outputs = run(engine, [Request(0, [1, 2, 3] * 100, 2, SamplingParams())])
        return outputs[0][0].cached_tokens

    assert [bool(cached_tokens(revision)) for revision in ("main", "v2", "main")] == [0, 0, 1]


def test_a_revision_stays_with_the_model_that_it_was_written_beside(tiny, tmp_path):
    profile = tmp_path / "pinned.toml"
    profile.write_text(f'extends = "cpu"\n[model]\nname = "{NAME}"\nrevision = "v1"')
    assert plan_for(tiny(), profile=profile).settings.model.revision is None
    with pytest.raises(SettingsError, match="is a folder"):
        plan_for(tiny(), {"model.revision": "v1"})
    with pytest.raises(SettingsError, match="not valid"):
        flag_layer({"model.revision": "../../other"})


def test_rm_asks_and_removes_one_revision_or_all_with_their_headers(hub):
    (old_folder,) = fetch_models(
        plan_for(NAME, {"model.revision": "v1"}).settings, ["model.safetensors"]
    )
    folder = fetch(NAME)
    fork = fetch("tests/fork")  # it has the same commit
    assert "Add --yes" in invoke(f"rm {NAME}").stderr
    assert saved_headers_path(old_folder).exists()
    assert invoke(f"rm {NAME} --revision v1 --yes").exit_code == 0
    assert not old_folder.exists() and not saved_headers_path(old_folder).exists()
    assert files_of(folder) == hub.files
    assert invoke(f"rm {NAME} --yes").exit_code == 0
    assert [model.folder for model in stored_models()] == [fork]
    assert "Did you mean tests/fork?" in str(invoke("rm tests/frok --yes").exception)
    assert invoke(f"rm {fork} --yes").exit_code == 2


def test_rm_refuses_the_revision_that_is_in_use(hub, monkeypatch):
    folders = [fetch(NAME), fetch(NAME, "v1")]
    plan = Planner.gather({"model.name": NAME}).plan()
    with instances.hold_budget(replace(plan, inherited=environment()), 1234):
        monkeypatch.setattr(instances.os, "getpid", lambda: 1)
        assert "in use" in str(invoke(f"rm {NAME} --yes").exception)
        assert invoke(f"rm {NAME} --revision {OLD_COMMIT[:7]} --yes").exit_code == 0
    assert [folder.exists() for folder in folders] == [True, False]


def test_a_draft_head_counts_as_in_use(tmp_path, monkeypatch):
    model = write_target(tmp_path / "model", "qwen")
    head = write_head(tmp_path / "head", "qwen")
    plan = plan_for(model, {"model.draft": str(head)}, environ=environment())
    with instances.hold_budget(plan):
        monkeypatch.setattr(instances.os, "getpid", lambda: 1)
        assert instances.users_of([head], environment())
        assert not instances.users_of([tmp_path / "hea"], environment())


def test_rm_removes_a_repository_that_is_too_damaged_to_list(hub):
    folder = fetch(NAME)
    (folder / "config.json").resolve().unlink()
    assert stored_models() == []
    assert invoke(f"rm {NAME} --yes").exit_code == 0 and not folder.parent.parent.exists()
    assert "is not among the models" in str(invoke("rm llama3:8b --yes").exception)


@pytest.mark.slow_unless("moe")
@pytest.mark.parametrize(
    ("family", "bits"), [("dense", 3), ("sliding", 8), ("moe", 4), ("hybrid", 4), ("mla", 6)]
)
def test_a_conversion_has_the_tensors_and_config_of_mlx_lms(tiny, tmp_path, family, bits):
    from mlx_lm import convert as reference_convert

    source = tiny(family, torch_dtype="bfloat16")
    reference_convert(str(source), str(tmp_path / "theirs"), quantize=True, q_bits=bits)
    ours = tmp_path / "ours"
    ours.mkdir()
    convert(source, ours, bits, 256 * 1024, plan_for().settings, lambda: Reading(None, None))
    expected, actual = weights_in(tmp_path / "theirs"), weights_in(ours)
    assert len(list(ours.glob(WEIGHTS))) > 1
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        assert actual[key].dtype == array.dtype and mx.array_equal(actual[key], array), key
    assert (ours / "config.json").read_text() == (tmp_path / "theirs/config.json").read_text()


@pytest.mark.e2e
@pytest.mark.parametrize("family", vision_models.FAMILIES)
def test_a_conversion_keeps_the_tower(tmp_path, family):
    source = vision_models.write_vision_model(tmp_path / "source", family)
    result = tmp_path / "result"
    result.mkdir()
    arguments = plan_for().settings, lambda: Reading(None, None)
    convert(source, result, 8, 8 * MIB, *arguments, keeps_tower=True)
    original, quantized = (plan_for(folder).fit.model_spec for folder in (source, result))
    assert quantized.quantized and quantized.vision.layout == original.vision.layout
    assert quantized.vision.weights_bytes == original.vision.weights_bytes
    layout = original.vision.layout
    request = vision_models.image_request(0, source, layout, vision_models.picture(layout, 0), "?")
    first_token = run(engine_for(result), [request])[0][0].token
    ids, values = zip(*first_token.alternatives, strict=True)
    # mlx-vlm loads the result too, except where its text model has other names than mlx-lm's.
    reference, tolerance = (source, 0.1) if family == "idefics3" else (result, 1e-3)
    expected = vision_models.reference_logprobs(reference, request.prompt, request.mm_items)[-1]
    assert values == pytest.approx(expected[list(ids)].tolist(), abs=tolerance)


@pytest.mark.e2e
def test_a_conversion_stays_in_its_room_and_refuses_too_little(tmp_path):
    source = write_model(tmp_path / "wide", hidden_size=512, num_hidden_layers=48)
    arguments = plan_for().settings, lambda: Reading(None, None)
    with pytest.raises(DoesNotFit, match="largest tensor"):
        convert(source, tmp_path, 8, MIB, *arguments)
    before_bytes = mx.get_active_memory()
    mx.reset_peak_memory()
    convert(source, tmp_path, 8, 4 * MIB, *arguments)
    assert sum(path.stat().st_size for path in tmp_path.glob(WEIGHTS)) > 12 * MIB
    assert mx.get_peak_memory() - before_bytes <= 4 * MIB


@pytest.mark.e2e
def test_a_model_is_quantized_under_a_name_that_serve_list_and_rm_know(tiny, tmp_path):
    name = f"{NAME}:4bit"
    with on_loopback(MockHub(files_of(tiny())), tmp_path) as env:
        store = tmp_path / "assets/mlx-launcher/converted"
        command = [*LAUNCH, "pull", NAME, "--bits", "4"]
        with subprocess.Popen(command, env=environment(env), stderr=subprocess.DEVNULL) as process:
            eventually(lambda: (store / ".unfinished").exists(), 120)
            process.terminate()
        assert process.returncode == 1
        assert [path.name for path in store.iterdir()] == [".lock"]
        pulled = launch("pull", NAME, "--bits", 4, env=env)
        assert pulled.stdout == f"{name}\n", pulled.stderr
        assert launch("rm", NAME, "--yes", env=env).returncode == 0
    env["HF_HUB_OFFLINE"] = "1"
    with serving(name, env=env) as server:
        assert server.post(prompt="a", max_tokens=2).json()["model"] == name
        assert "in use" in launch("rm", name, "--yes", env=env).stderr
        (model,) = json.loads(launch("list", "--json", env=env).stdout)["models"]
        assert (model["name"], model["precision"]) == (name, "4-bit")
        assert model["used_by"] == [server.process.pid]
    assert launch("rm", name, "--yes", env=env).returncode == 0
    assert [path.name for path in store.iterdir()] == [".lock"]


def test_a_converted_model_is_only_its_own_revision(hub):
    name = f"{NAME}:4bit"
    with pytest.raises(LaunchError, match=f"launch pull {NAME} --bits 4"):
        fetch(name)
    with converted.creating(converted.Provenance(name, NAME, "v1", OLD_COMMIT, None)):
        assert stored_models() == []
    assert converted.checked_folder(name, "v1") == converted.checked_folder(name, OLD_COMMIT)
    with pytest.raises(LaunchError, match="not from revision main"):
        converted.checked_folder(name, "main")


def test_a_missing_model_that_was_made_from_a_folder_asks_for_the_path(hub):
    with pytest.raises(LaunchError, match="launch pull PATH/mine --bits 4"):
        fetch("mine:4bit")
