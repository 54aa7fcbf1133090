"""The estimate of speed, the chips that it knows, and the list that `launch fit` ranks."""

import json
import tomllib
from dataclasses import replace

import pytest
from click.testing import CliRunner

from launcher.cli.fit_view import print_shortlist, print_survey
from launcher.cli.main import launch
from launcher.cli.plan_view import print_plan
from launcher.errors import SettingsError
from launcher.hardware.chips import chip_of
from launcher.hardware.detect import detect, simulate
from launcher.planner import Planner
from launcher.planning.speed import estimate_speed
from launcher.reports.explain import explain
from launcher.reports.fit import fit_report
from launcher.reports.shortlist import format_entry, shortlist_report
from launcher.settings.layers import flag_layer
from launcher.settings.profiles import load_profile, shipped_profiles
from launcher.settings.sizes import GIB
from tests.support import heads, machines
from tests.support.models import write_config
from tests.support.plans import MACHINE, plan_for, size_here
from tests.support.vision_models import write_vision_config


def planner_for(profile, chip=None, sizer=size_here, **flags):
    planner = Planner(MACHINE, load_profile(str(profile)), (flag_layer(flags),), {}, sizer)
    return planner.simulated().with_chip(chip)


def ranked(profile, chip=None, **flags):
    models = shortlist_report(planner_for(profile, chip, None, **flags))["models"]
    return {model["name"].partition("/")[2]: model for model in models}


@pytest.mark.parametrize(
    ("family", "name", "gib", "gb_per_s"),
    [
        ("m-series", "Apple M1", 16, 68),
        ("m-series", "Apple M4 Max", 64, 546),
        ("m-series", "Apple M4 Max", 36, 410),
        ("m-series", "Apple M6 Max", 64, None),
        ("m-series", "Apple Paravirtual device", 16, None),
        ("gb10", "NVIDIA GB10", 122, 273),
        ("strix-halo", "AMD Strix Halo", 96, 256),
        ("cuda", "NVIDIA H100 80GB HBM3", 80, 3350),
        ("cuda", "NVIDIA A100-SXM4-80GB", 80, 2039),
        ("cuda", "NVIDIA GeForce RTX 3060", 12, 360),
        ("cuda", "NVIDIA GeForce RTX 3060", 8, 240),
        ("cuda", "NVIDIA GeForce RTX 3070 Ti", 8, 608),
        ("cuda", "NVIDIA GeForce RTX 4070 Ti SUPER", 16, 672),
        ("cuda", "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 96, 1792),
        ("cuda", "NVIDIA GeForce RTX 4090 Laptop GPU", 16, None),
    ],
)
def test_the_bandwidth_comes_from_the_chips_name(family, name, gib, gb_per_s):
    chip = chip_of(replace(MACHINE, family=family, name=name, device_bytes=gib * GIB))
    assert (chip and chip.gb_per_s) == gb_per_s


def test_a_profiles_chip_does_not_replace_a_real_one(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('extends = "m-series-64g"\nhardware.bandwidth = 900')

    def bandwidth(name, profile):
        hardware = detect(machines.mac(tmp_path, name, 64, 55662788608))
        planner = Planner.gather(
            profile=profile, discover_config=False, environ={}, hardware=hardware
        )
        return (chip := chip_of(planner.hardware)) and chip.gb_per_s

    assert bandwidth("Apple M1 Max", "m-series-64g") == bandwidth("Apple M1 Max", path) == 400
    assert (bandwidth("Apple M9 Max", "m-series-64g"), bandwidth("Apple M9 Max", path)) == (
        None,
        900,
    )
    assert chip_of(simulate(load_profile(str(path)))).gb_per_s == 900
    path.write_text('extends = "m-series-64g"\nhardware.name = "Apple M2 Max"')
    assert chip_of(simulate(load_profile(str(path)))).name == "M2 Max"


@pytest.mark.parametrize(
    ("chip", "cause"), [("M4 Mux", "Did you mean M4 Max?"), ("H100", "a profile of cuda")]
)
def test_a_wrong_chip_is_refused(chip, cause):
    with pytest.raises(SettingsError, match=cause):
        planner_for("m-series-64g", chip)


def test_a_token_reads_its_experts_and_no_untied_embedding(tmp_path):
    def spec(folder, family="dense", **config):
        write_config(tmp_path / folder, family, hidden_size=64, vocab_size=1000, **config)
        return plan_for(tmp_path / folder, profile="gb10", hardware=None).fit.model_spec

    embedding_bytes = 2 * 64 * 1000
    tied = spec("tied", tie_word_embeddings=True)
    untied = spec("untied", tie_word_embeddings=False)
    assert tied.active_bytes == tied.weights_bytes == untied.active_bytes
    assert untied.weights_bytes - untied.active_bytes == embedding_bytes
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    moe = spec("moe", "moe", tie_word_embeddings=False, **sizes)
    idle_bytes = moe.num_layers * 6 * 3 * 2 * 64 * 32
    assert moe.weights_bytes - moe.active_bytes == embedding_bytes + idle_bytes
    assert (tied.num_expert_layers, moe.num_expert_layers) == (0, moe.num_layers)


# Published by mlxcel and Rapid-MLX, and our own on the H100. All but the first were held out.
@pytest.mark.parametrize(
    ("profile", "chip", "model", "measured"),
    [
        ("gb10", None, "Qwen3.8-27B-4bit", 13.4),
        ("gb10", None, "Qwen3.5-4B-MLX-4bit", 75.2),
        ("m-series-128g", "M5 Max", "Qwen3.6-35B-A3B-4bit", 151.6),
        ("m-series-64g", "M2 Max", "gpt-oss-20b-MXFP4-Q8", 86.0),
        ("m-series-24g", "M4 Pro", "Qwen3.5-9B-4bit", 43.4),
        ("cuda", "H100", "Qwen3.6-35B-A3B-4bit", 562),
    ],
)
def test_a_measured_rate_is_within_the_range(profile, chip, model, measured):
    low, high = ranked(profile, chip)[model]["speed"]["range"]
    assert low < measured < high


def test_without_compiled_decode_a_gpu_is_slower(tmp_path):
    write_config(tmp_path, head_dim=128)

    def speed(**flags):
        plan = planner_for("cuda", **{"model.name": str(tmp_path)}, **flags).plan()
        return estimate_speed(plan.fit).decode_tokens_per_s

    assert speed(**{"fast.compiled_decode": False}) < speed() / 2


def test_a_cpu_is_limited_by_its_cores_and_then_by_its_memory(tmp_path):
    write_config(tmp_path)

    def speed(cores, bandwidth=None, compiler="g++", **flags):
        hardware = replace(MACHINE, cpu_cores=cores, compiler=compiler, bandwidth=bandwidth)
        return estimate_speed(plan_for(tmp_path, flags, hardware=hardware).fit)

    def gb_per_s(*arguments, **flags):
        return speed(*arguments, **flags).bandwidth_gb_per_s

    assert gb_per_s(4) == 2 * gb_per_s(2) == gb_per_s(4, **{"fast.cpu_threads": 16})
    assert gb_per_s(64) == gb_per_s(32) < gb_per_s(32, 400.0)
    assert "assumed" in speed(64).basis and "assumed" not in speed(64, 100.0).basis
    assert gb_per_s(64, None, None) < gb_per_s(1)


def test_explain_and_fit_give_one_estimate_and_call_it_one(tmp_path, capsys):
    write_config(tmp_path)
    plan = planner_for("m-series-64g", "M2 Max", **{"model.name": str(tmp_path)}).plan()
    document = explain(plan)
    here = replace(planner_for("m-series-64g"), hardware=replace(plan.hardware, simulated=False))
    survey = fit_report(here, [str(tmp_path)], [], [], "M2 Max")
    (model,) = survey["models"]
    assert model["here"]["speed"] == document["speed"]
    assert {machine["chip"] for machine in survey["machines"]} == {"M2 Max"}
    print_plan(document, False)
    print_survey(survey)
    text = capsys.readouterr().out
    assert text.count(f"about {document['speed']['decode_tokens_per_s']:,g} tokens a second (") == 2
    assert "That is an estimate: a token reads" in text and "the M2 Max's 400 GB/s" in text


def test_an_unknown_chip_gets_no_estimate_and_the_way_to_one(tmp_path, capsys):
    write_config(tmp_path)
    hardware = detect(machines.mac(tmp_path, "Apple M9 Max", 64, 55662788608))
    print_plan(document := explain(plan_for(tmp_path, hardware=hardware)), False)
    assert document["speed"] is None
    assert "Give it in GB/s with --chip." in capsys.readouterr().out


@pytest.mark.parametrize("name", ["m-series-16g", "m-series-64g", "gb10", "cuda", "cpu"])
def test_the_list_recommends_a_model_that_fits(name, capsys):
    document = shortlist_report(planner_for(name, sizer=None))
    best = document["models"][0]
    print_shortlist(document)
    assert best["fits"] and best["weights_bytes"] < document["machine"]["budget_bytes"]
    assert capsys.readouterr().out.endswith(f"  launch serve {best['name']}\n")


def test_the_ranking_follows_the_bandwidth_and_the_budget():
    assert next(iter(ranked("m-series-64g", "M5 Max"))) == "Qwen3.8-27B-4bit"
    on_gb10 = ranked("gb10")
    assert on_gb10["Qwen3.8-27B-4bit"]["verdict"] == "slow"
    assert next(iter(on_gb10.values()))["verdict"] == "good"
    assert next(iter(ranked("gb10", **{"memory.budget_gib": 12}))) == "Qwen3.5-9B-4bit"


def test_every_shipped_gpu_has_a_chip():
    hardware = map(simulate, shipped_profiles().values())
    assert all(chip_of(machine) for machine in hardware if machine.family != "cpu")


@pytest.mark.parametrize("part", [None, "vision", "draft_head"])
def test_an_entry_of_the_list_gives_the_plan_of_its_model(tmp_path, monkeypatch, part):
    if part == "vision":
        pytest.importorskip("mlx_vlm")
        write_vision_config(tmp_path, "qwen3_5", text={"max_position_embeddings": 10**8})
    elif part:
        model = heads.write_target(tmp_path / "model", "qwen")
        heads.put_inside(tmp_path / "inside", model, heads.write_head(tmp_path / "head", "qwen"))
        tmp_path /= "inside"
    else:
        write_config(tmp_path, "hybrid", max_position_embeddings=10**8)
    planner = planner_for("m-series-16g", **{"model.name": str(tmp_path)})
    plan = planner.plan()
    assert not part or getattr(plan.fit.model_spec, part)
    entry = format_entry(size_here(str(tmp_path), [None], plan.settings)[0])
    (tmp_path / "list.toml").write_text(f"date = 2026-01-01\n{entry}")
    monkeypatch.setattr("launcher.reports.shortlist._LIST_FILE", tmp_path / "list.toml")
    (model,) = shortlist_report(replace(planner, sizer=None))["models"]
    assert tomllib.loads(entry)["models"][0]["name"] == model["name"]
    assert (model["max_context"], model["speed"]) == (
        plan.fit.longest_context(),
        explain(plan)["speed"],
    )


@pytest.mark.e2e
def test_fit_with_no_model_needs_no_hub():
    away = {"HF_HUB_OFFLINE": "1"}
    done = CliRunner().invoke(launch, ["fit", "--no-config", "--json"], env=away)
    assert len(json.loads(done.stdout)["models"]) >= 8
    refused = CliRunner().invoke(launch, ["fit", "--kv-bits", "8"])
    assert "--kv-bits needs a model" in refused.stderr
