"""The output of `launch explain` and `launch fit`, which people use to choose a model."""

import json

import pytest

from launcher.cli.plan_view import print_plan
from launcher.errors import LaunchError
from launcher.reports.check import check_profiles
from launcher.reports.explain import explain
from launcher.settings.declarations import DECLARATIONS
from tests.support.commands import environment, launch
from tests.support.models import write_config
from tests.support.plans import plan_for
from tests.support.pooling_models import write_embedder

pytestmark = pytest.mark.e2e


# Synthetic: 17 billion parameters, in few layers.
LARGE = {"hidden_size": 16384, "intermediate_size": 65536, "num_hidden_layers": 4, "head_dim": 128}
LARGE |= {"num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 65536}


def printed(capsys, plan, everything=False):
    capsys.readouterr()
    print_plan(explain(plan), everything)
    return capsys.readouterr().out


def test_explain_leads_with_the_verdict_and_lists_what_was_chosen(tiny, capsys):
    model = tiny("sliding", bits=4)
    plan = plan_for(model, {"batch.parallel": 2})
    text = printed(capsys, plan)
    assert text.startswith(
        f"{model} (4-bit) fits, with 4,096 tokens of context, even for 2 requests at once.\n"
    )
    assert text.index("window 24, held in pages of 256") < text.index("Budget")
    assert "cli: --parallel" in text
    assert "server.port" not in text
    everything = printed(capsys, plan, everything=True)
    assert all(f"\n{key} " in everything for key in DECLARATIONS)


def test_a_model_that_cannot_be_served_is_not_said_to_fit(tmp_path, capsys):
    write_config(tmp_path, model_type="unheard_of")
    assert printed(capsys, plan_for(tmp_path)).startswith(f"{tmp_path} (bfloat16) cannot be served")
    done = launch("fit", tmp_path, "--profile", "gb10", "--json")
    (model,) = json.loads(done.stdout)["models"]
    assert (done.returncode, model["servable"], model["machines"][0]["fits"]) == (0, False, False)


@pytest.mark.parametrize(
    ("config", "dtype", "cause"),
    [
        ({}, "float32", None),
        ({}, "bfloat16", "only in float32"),
        ({"model_type": "unheard_of"}, "auto", "mlx-lm cannot load"),
    ],
)
def test_servable_says_whether_a_model_that_fits_would_start(
    tmp_path, capsys, config, dtype, cause
):
    write_config(tmp_path, "moe", **config)
    plan = plan_for(tmp_path, {"model.dtype": dtype})
    model = explain(plan)["model"]
    assert (model["fits"], model["servable"]) == (True, not cause)
    assert ("cannot be served" in printed(capsys, plan)) == bool(cause)
    if cause:
        assert cause in model["problem"] and cause in plan.warnings[-1]
        with pytest.raises(LaunchError, match=cause):
            plan.check_runs()
        flags = ["--dtype", dtype, "--no-cpu-kernels", "--profile", "cpu", "--json"]
        done = launch("fit", tmp_path, *flags)
        (cell,) = json.loads(done.stdout)["models"][0]["machines"]
        assert not cell["fits"] and cause in cell["problem"]


def test_a_strict_check_fails_a_model_that_would_not_start(tmp_path):
    write_config(tmp_path, "moe")
    for table, dtype in (("model", "dtype"), ("models.one", "model.dtype")):
        path = tmp_path / "mine.toml"
        machine = 'extends = "cpu"\nfast.cpu_kernels = false'
        path.write_text(f'{machine}\n[{table}]\nname = "./"\n{dtype} = "bfloat16"')
        (finding,) = [
            finding
            for finding in check_profiles([str(path)], environment(), True)
            if finding.status
        ]
        assert "only in float32" in finding.message


def test_a_cell_of_fit_is_what_explain_says(tmp_path):
    write_config(tmp_path, **LARGE)
    done = launch("fit", tmp_path, "--bits", "4,8", "--kv-bits", 8, "--json")
    document = json.loads(done.stdout)
    assert (done.returncode, document["schema"]) == (0, 1)
    assert [model["quantization"] for model in document["models"]] == ["4-bit", "8-bit"]
    four, eight = (
        {cell["profile"]: cell for cell in model["machines"]} for model in document["models"]
    )
    assert list(four) == [machine["profile"] for machine in document["machines"]]
    assert (eight["m-series-16g"]["fits"], eight["gb10"]["max_context"]) == (False, 65536)
    machine = ("--profile", "m-series-24g", "--simulate", "--kv-bits", 8)
    explained = launch("explain", tmp_path, "--bits", 4, *machine, "--json")
    longest = json.loads(explained.stdout)["model"]["max_context"]
    assert 0 < four["m-series-24g"]["max_context"] == longest < 65536


def test_the_table_of_fit(tmp_path):
    write_config(tmp_path / "large", **LARGE)
    machines = [f"--profile=m-series-{size}g" for size in (16, 32)]
    budget = ("--gpu-memory-utilization-gb", 20)
    done = launch("fit", "large", *machines, *budget, cwd=tmp_path)
    assert done.returncode == 0
    assert [line.split() for line in done.stdout.splitlines()[:6]] == [
        ["large"],
        ["bfloat16"],
        ["32.02", "GiB"],
        ["Profile", "Chip", "Budget", "Context", "tok/s"],
        ["m-series-16g", "M4", "see", "below", "-"],
        ["m-series-32g", "M4", "20.00", "GiB", "-", "-"],
    ]
    assert "20 GiB is more than the pool" in done.stdout


def test_fit_does_not_mark_an_embedder_as_too_large(tmp_path):
    done = launch("fit", write_embedder(tmp_path), "--profile", "m-series-64g")
    row = done.stdout.splitlines()[4].split()
    assert (row[0], row[-1]) == ("m-series-64g", "n/a") and int(row[-2]) > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./missing", "--bits", "4,7"], "'7' is not one of"),
        (["./missing", "--profile", "gb1"], "Did you mean gb10?"),
        (["./missing"], "is not a folder with a config.json"),
    ],
)
def test_fit_names_a_mistake(arguments, cause):
    done = launch("fit", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
