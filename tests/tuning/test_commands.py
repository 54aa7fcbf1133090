"""`bench`, `tune` and `soak`, end to end on a tiny model. No speed is asserted."""

import json
import math
import re
import signal
import subprocess
import tomllib
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import psutil
import pytest

from launcher.errors import LaunchError
from launcher.settings.declarations import MASK
from launcher.settings.sizes import GIB, MIB
from launcher.tuning.bench import Bench
from launcher.tuning.client import Client
from launcher.tuning.results import Result, Round, Sample, command_line
from launcher.tuning.soak import PressureStep, count_starved, faults, step_seconds
from launcher.tuning.trial_runner import TrialFailed, Trials
from launcher.tuning.workloads import Workload
from tests.support.commands import LAUNCH, environment, launch, serving
from tests.support.models import write_parrot
from tests.support.plans import plan_for

pytestmark = pytest.mark.e2e


SMALL = ("--prompt-tokens", "40", "--max-tokens", "6")


def test_the_figures_of_a_round():
    samples = [Sample(0, [1, 2, 4], 3, outcome="ok"), Sample(0, [3, 4], 2, outcome="ok"), Sample(0)]
    assert Round.of(samples, 5, None) == Round(5, 5, 1, 0.625, 2, 2.9, 1, 1.9, 2, failures=1)


def test_the_workloads():
    def lengths(name, clients):
        return [request.prompt_tokens for request in Workload(name, clients).requests()]

    assert sorted(lengths("mixed", 4)) == [32, 128, 512, 2048]
    assert lengths("long-prompt", 3) == [12000, 256, 256]
    assert {request.shared_tokens for request in Workload("shared-prefix", 2).requests()} == {2000}


def test_bench_against_mlx_lms_server(tiny, tmp_path):
    model = tmp_path / "<script>$x"
    model.symlink_to(tiny())
    files = ("--output", tmp_path / "b.json", "--report", tmp_path / "b.html")
    done = launch(
        "bench",
        "--model",
        model,
        "--against",
        "mlx-lm",
        "--clients",
        "1,2",
        "--repeats",
        2,
        "--api-key",
        "hunter2",
        *SMALL,
        *files,
    )
    assert "Ratio" in done.stdout
    text = (tmp_path / "b.json").read_text()
    page = (tmp_path / "b.html").read_text()
    result = json.loads(text)
    assert (result["schema"], result["kind"], result["plan"]["model"]["name"]) == (
        1,
        "bench",
        str(model),
    )
    runs = [
        (run["label"], run["workload"]["clients"], len(run["rounds"]), run["summary"]["failures"])
        for run in result["runs"]
    ]
    assert runs == [
        ("launch", 1, 2, 0),
        ("mlx-lm", 1, 2, 0),
        ("launch", 2, 2, 0),
        ("mlx-lm", 2, 2, 0),
    ]
    assert result["runs"][2]["summary"]["tokens"] == 12
    assert page.count("<svg") == 3
    assert "<script>" not in page
    assert "hunter2" not in text + page


def test_mlx_lms_server_runs_a_models_code_and_its_short_completions_are_noted(tmp_path):
    write_parrot(tmp_path, ["word"])
    (tmp_path / "own.py").write_text("from mlx_lm.models.llama import Model, ModelArgs")
    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"model_file": "own.py", "eos_token_id": 0}))
    flags = ("--against", "mlx-lm", "--trust-remote-code", "--clients", 1, "--repeats", 1)
    done = launch("bench", "--model", tmp_path, *flags, *SMALL, "--json")
    notes = [run["note"] for run in json.loads(done.stdout)["runs"]]
    assert notes == ["", "answers ended early: 1 of 6 tokens"]


def test_a_result_records_no_secret_flag(monkeypatch):
    monkeypatch.setattr("sys.argv", ["launch", "bench", "--cluster-key", "a", "--cluster-key=b"])
    assert command_line(None) == f"launch bench --cluster-key '{MASK}' '--cluster-key={MASK}'"


def test_bench_drives_any_server(tiny):
    with serving(tiny()) as server:
        done = launch(
            "bench",
            "--url",
            f"{server.url}/v1",
            "--workload",
            "shared-prefix:2",
            "--long-tokens",
            300,
            "--repeats",
            1,
            "--json",
            *SMALL,
        )
        assert server.log.count("prompt=332 completion=6 cached=288") >= 2
        ours = ("--model", tiny(), "--clients", 1, "--repeats", 1, *SMALL)
        *_, our_row, their_row, _, verdict = launch(
            "bench", *ours, "--against", server.url
        ).stdout.splitlines()
    assert re.match(r"launch .* \d+\.\d\dx ", our_row) and their_row.startswith(server.url)
    assert verdict.endswith(f"times the rate of {server.url}.")
    assert "--against takes" in launch("bench", "--against", "vllm").stderr
    assert json.loads(done.stdout)["runs"][0]["summary"]["tokens"] == 12
    assert "no effect" not in done.stderr
    gone = launch("bench", "--url", server.url, "--kv-bits", 8).stderr
    assert "lists no model" in gone and "--kv-bits has no effect with --url" in gone


@pytest.mark.parametrize(
    ("fragment", "listed", "measured"),
    [
        ("", ["ours.gguf"], "ours.gguf"),
        ("", ["team/other", "fork/Ours", "team/ours"], "team/ours"),
        ("", ["team/other", "/models/Ours"], "/models/Ours"),
        ("#ours:8b", ["other:8b", "ours:8b"], "ours:8b"),
        ("", ["other:8b", "ours:8b"], None),
    ],
)
def test_a_rival_is_measured_on_our_model(tiny, monkeypatch, fragment, listed, measured):
    listing = json.dumps({"data": [{"id": name} for name in listed]})
    monkeypatch.setattr(Client, "get", lambda self, path: (200, listing))
    monkeypatch.setattr(Client, "complete", lambda self, body: Sample(0, outcome="ok"))
    monkeypatch.setattr("launcher.tuning.bench.own_server", Mock(side_effect=StopIteration))
    plan = plan_for(tiny())
    url = f"http://127.0.0.1:1{fragment}"
    monkeypatch.setitem(vars(plan.fit.model_spec), "name", "team/ours")
    bench = Bench(Result("bench", plan), [], 1, lambda _: None)
    with pytest.raises(StopIteration if measured else LaunchError) as raised:
        bench.run_plan(plan, [url], True)
    if measured:
        assert bench.result.details["servers"][url]["model"] == measured
    else:
        assert f"--against '{url}#other:8b'" in str(raised.value)


@pytest.mark.parametrize("flag", ["--url", "--against"])
def test_a_malformed_address_is_a_usage_error(flag):
    done = launch("bench", flag, "http://[::1")
    assert done.returncode == 2 and f"{flag} takes" in done.stderr


def test_ctrl_c_keeps_the_best_so_far_in_a_profile_that_passes_check(tiny, tmp_path):
    path = tmp_path / "tuned.toml"
    command = [
        *LAUNCH,
        "tune",
        "--model",
        tiny(),
        "--output",
        path,
        "--max-batch-prefill",
        "2",
        *SMALL,
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, env=environment()
    ) as process:
        next(line for line in process.stderr if "batch.parallel=" in line)
        process.send_signal(signal.SIGINT)
        assert "Wrote" in process.stderr.read()
    profile = tomllib.loads(path.read_text())
    assert (profile["basis"], profile["batch"]["max_prefill"]) == ("measured", 2)
    assert profile["evidence"]["best"]["tokens_per_second"] > 0
    assert launch("check", "--strict", path).returncode == 0
    document = json.loads(
        launch("explain", "--json", "--profile", path, "--model", tiny("sliding")).stdout
    )
    assert document["settings"]["batch.max_prefill"]["where"] == str(path)
    assert "memory" not in profile and "max_queue" not in profile["batch"]
    assert any("was tuned on the model" in warning for warning in document["warnings"])


def test_ctrl_c_keeps_the_finished_rounds_of_a_bench(tiny, tmp_path):
    path = tmp_path / "bench.json"
    command = [*LAUNCH, "bench", "--model", tiny(), "--repeats", "9999", "--output", path, *SMALL]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment()
    ) as process:
        next(line for line in process.stderr if "2/9999" in line)
        process.send_signal(signal.SIGINT)
        table, messages = process.communicate()
    assert "Interrupted" in messages
    assert "uniform x1" in table
    (run,) = json.loads(path.read_text())["runs"]
    assert len(run["rounds"]) >= 2
    assert run["summary"]["failures"] == 0


def test_a_sweep_loads_the_model_once(tiny):
    done = launch(
        "tune",
        "--model",
        tiny(),
        "--sweep",
        "parallel=1,2",
        "--sweep",
        "prompt-cache=on,off",
        "--repeats",
        1,
        "--json",
        *SMALL,
    )
    result = json.loads(done.stdout)
    assert [list(run["settings"].values()) for run in result["runs"]] == [
        [1, True],
        [1, False],
        [2, True],
        [2, False],
    ]
    assert [run["summary"]["tokens"] for run in result["runs"]] == [48] * 4
    assert result["details"]["model_loads"] == 1


def test_a_crashed_trial_is_replaced(tiny):
    plan = plan_for(tiny(), environ=environment())
    with closing(Trials(plan, Workload("uniform", 2, 10, 3))) as trials:
        trials.measure(plan, math.inf)
        (child,) = [
            process
            for process in psutil.Process().children()
            if "launcher.tuning.trial_child" in process.cmdline()
        ]
        child.kill()
        with pytest.raises(TrialFailed):
            trials.measure(plan, math.inf)
        assert (trials.measure(plan, math.inf).tokens, trials.loads) == (6, 2)


def test_soak_with_pressure(tiny):
    done = launch(
        "soak", "--model", tiny(), "--duration", 2, "--pressure", "64M..128M", "--json", *SMALL
    )
    details = json.loads(done.stdout)["details"]
    assert (done.returncode, details["faults"]) == (0, [])
    assert "Passed: the footprint stayed within the budget" in done.stderr
    assert [step["pressure_bytes"] // MIB for step in details["steps"]] == [
        0,
        64,
        96,
        128,
        96,
        64,
        0,
    ]
    assert {request["outcome"] for request in details["requests"]} == {"ok", "cancelled"}


def test_the_next_step_of_a_soak_makes_up_for_an_overrun():
    assert step_seconds(70, spent_seconds=0, index=0) == 10
    assert step_seconds(70, spent_seconds=13, index=1) == 7
    assert step_seconds(70, spent_seconds=200, index=3) == 5


@pytest.mark.parametrize(("available", "starved"), [(12 * GIB, 1), (2 * GIB, 0), (None, 0)])
def test_a_refusal_fails_a_soak_only_if_the_machine_had_the_memory(available, starved):
    plan = plan_for(overrides={"memory.budget_gib": 4})
    step = PressureStep(0, available, 0, 0, 2 * GIB, 0, 0, 0, 0, 0, 0, {})
    samples = [Sample(0, outcome="refused", detail=code) for code in ("memory_pressure", "429")]
    assert count_starved(plan, step, samples) == starved
    assert len(faults([step], starved=starved)) == starved


def test_what_fails_a_soak():
    calm = PressureStep(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 100 * MIB, {"ok": 5, "refused": 1})

    def resting(*mib):
        return [replace(calm, resting_bytes=size * MIB) for size in mib]

    assert faults(resting(100, 160, 161, 150, 170, 171)) == []
    assert "keeps growing" in faults(resting(100, 110, 120, 130, 140))[0]
    for graphs in (False, True):
        (fault,) = faults(resting(100, 110, 120, 130, 140), graphs=graphs)
        assert ("--cuda-graph-cache-size" in fault) == graphs
    assert faults([replace(calm, outcomes={"refused": 9})]) == ["Every request was refused."]
    assert "passed the budget" in faults([replace(calm, overshoot_bytes=1)])[0]
    assert "2 requests were lost" in faults([replace(calm, outcomes={"lost": 2})])[0]
