"""The `launch` commands that need no server: their output, errors and exit statuses."""

import json
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from launcher.cli.main import launch as command
from launcher.settings.declarations import DECLARATIONS
from tests.support.commands import ROOT, environment, launch
from tests.support.models import write_config, write_parrot

EXAMPLES = ROOT / "examples"


@pytest.fixture
def no_backend(tmp_path):
    """Return environment variables under which importing MLX fails."""
    (tmp_path / "stub/mlx").mkdir(parents=True)
    (tmp_path / "stub/mlx/__init__.py").write_text("raise ImportError('libmlx.so is missing')")
    return {"PYTHONPATH": str(tmp_path / "stub")}


def test_explain_json():
    arguments = ("--profile", "M-Series-256G", "explain", "--json", "--simulate", "--no-batch")
    document = json.loads(launch(*arguments, env={"LAUNCH_BATCH__MAX_QUEUE": "3"}).stdout)
    assert (document["schema"], document["model"], document["hardware"]["simulated"]) == (
        1,
        None,
        True,
    )
    assert document["settings"].keys() == DECLARATIONS.keys()
    assert document["settings"]["batch.enabled"]["where"] == "--no-batch"
    assert document["settings"]["batch.max_queue"] == {
        "value": 3,
        "layer": "env",
        "where": "LAUNCH_BATCH__MAX_QUEUE",
        "overrides": [{"value": 256, "layer": "default", "where": "built in"}],
    }


def test_explain_without_a_model_imports_no_mlx():
    imported = launch("explain", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "launcher.planner" in imported
    assert not re.search(r"\| +(mlx|mlx_lm|transformers|huggingface_hub)$", imported, re.M)


@pytest.mark.e2e
def test_explain_prints_its_plan_when_it_exits_3_and_no_weight_is_read(tmp_path):
    folder = tmp_path / "[bold]big"
    write_config(folder, hidden_size=8192, vocab_size=10**5)
    explained = launch("explain", "--model", folder, "--gpu-memory-utilization-gb", 1)
    assert explained.returncode == 3
    assert "[bold]big" in explained.stdout
    assert "over the budget" in explained.stdout
    assert "\x1b" not in explained.stdout
    assert launch("--model", folder, "--gpu-memory-utilization-gb", 1).returncode == 3


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (
            ["--gpu-memory-utilization", "0.5", "--gpu-memory-utilization-gb", "2"],
            2,
            "mutually exclusive",
        ),
        (["--config", "missing.toml"], 2, "missing.toml: cannot read it"),
        (["--model", "./missing"], 2, "is not a folder with a config.json"),
        (["--model", "nobody/nothing"], 2, "the hub did not give it"),
    ],
)
def test_bad_settings_give_a_one_line_error(arguments, status, cause):
    done = launch(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert cause in done.stderr


@pytest.mark.e2e
def test_a_missing_backend(no_backend, tiny, tmp_path):
    served = launch(env=no_backend)
    assert (served.returncode, served.stderr.count("\n")) == (1, 1)
    assert "mlx[cpu]" in served.stderr
    assert launch("doctor", env=no_backend).returncode == 1
    profile = tmp_path / "p.toml"
    profile.write_text(f'extends = "cuda"\nmodel.name = "{tiny()}"')
    lenient, strict = (
        launch("check", profile, *more, env=no_backend) for more in ([], ["--strict"])
    )
    assert (lenient.returncode, strict.returncode) == (0, 2)
    assert "sizing was skipped" in lenient.stdout


@pytest.mark.e2e
def test_check_reports_every_problem(tiny, tmp_path):
    (tmp_path / "a,1.toml").write_text(
        'extends = "cuda"\nbatch.paralel = 2\nmemory.utilization = "9\\n::x"'
    )
    (tmp_path / "b.toml").write_text('extends = "m-series-16g"\nmemory.budget_gib = 14')
    (tmp_path / "c.toml").write_text(
        f'extends = "cpu"\nmodel.name = "{tiny()}"\nmemory.budget_gib = 0.3\nbatch.parallel = 64\n'
        "requires = {context = 4096, concurrency = 64}"
    )
    files = ("a,1.toml", "b.toml", "c.toml")
    done = launch("check", "--json", *files, cwd=tmp_path)
    assert done.returncode == 2
    assert [
        (problem["file"], problem["key"]) for problem in json.loads(done.stdout)["problems"]
    ] == [
        ("a,1.toml", "batch.paralel"),
        ("a,1.toml", "memory.utilization"),
        ("b.toml", "memory.budget_gib"),
        ("c.toml", "requires.concurrency"),
    ]
    lines = launch("check", "--format", "github", files[0], cwd=tmp_path).stdout.splitlines()
    assert [line.partition(",title")[0] for line in lines] == [
        f"::error file=a%2C1.toml,line={number}" for number in (2, 3)
    ]


@pytest.mark.e2e
def test_profiles_are_listed_shown_and_saved(tmp_path):
    assert sum(profile["fits"] for profile in json.loads(launch("profiles", "--json").stdout)) == 1
    assert launch("profiles", "show", "gb10-122g").stdout.startswith("# gb10\n")
    path = tmp_path / "new folder/mine.toml"
    flags = ("--no-prompt-cache", "--cache-limit", "1g", "--api-key", "hunter2")
    launch("profiles", "save", path, *flags, env={"LAUNCH_BATCH__PARALLEL": "3"})
    assert "hunter2" not in path.read_text()
    assert launch("check", path).returncode == 0
    settings = json.loads(launch("explain", "--json", "--profile", path).stdout)["settings"]
    keys = ("batch.parallel", "prompt_cache.enabled", "allocator.cache_limit")
    assert [(settings[key]["value"], settings[key]["where"]) for key in keys] == [
        (value, str(path)) for value in (3, False, 2**30)
    ]
    before = path.read_text()
    assert launch("profiles", "save", path, "--profile", path).returncode == 2
    assert path.read_text() == before


@pytest.mark.e2e
def test_generate_and_the_python_example(tmp_path):
    parrot = write_parrot(tmp_path, ["<think>", "Hmm.", "</think>", "Paris."])
    assert launch("generate", "Capital?", "--model", parrot).stdout == "Paris.\n"
    example = [sys.executable, EXAMPLES / "python_api.py", parrot]
    printed = subprocess.run(example, capture_output=True, text=True, env=environment()).stdout
    assert printed.startswith("runtime overhead")
    assert printed.endswith("\nParis.\n")


def test_help_version_and_shell_completion():
    text = launch("--help").stdout
    assert all(part in text for part in ("Examples:", "--max-batch-size", "launch serve --help"))
    assert "--cluster-timeout" not in text
    every_setting = CliRunner().invoke(command, ["serve", "--help"]).stdout
    assert all(declaration.flag in every_setting for declaration in DECLARATIONS.values())
    assert launch("--version").stdout.startswith("mlx-launcher, version ")
    words = {
        "_LAUNCH_COMPLETE": "bash_complete",
        "COMP_WORDS": "launch --profile gb10-",
        "COMP_CWORD": "2",
    }
    assert launch(env=words).stdout == "plain,gb10-122g\n"


def test_the_example_profiles(no_backend):
    """Their models are on the hub, so only the settings are checked here."""
    done = launch("check", *EXAMPLES.rglob("*.toml"), env=no_backend)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "6 ok, 0 failed")


def test_the_example_workflow_uses_a_real_command():
    workflow = re.search(r"run: (launch .*)", (EXAMPLES / "team/check-profiles.yml").read_text())[1]
    _, name, *arguments = shlex.split(workflow)
    assert command.commands[name].make_context(name, arguments).args == []


def test_saving_loses_no_file_and_keeps_another_machines_hardware(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text("# written by hand")
    launch("profiles", "save", path, "--profile", "strix-halo-64g", "--parallel", 2)
    assert (tmp_path / "mine.toml.bak").read_text() == "# written by hand"
    assert launch("check", path).stdout == "1 ok, 0 failed\n"


@pytest.mark.parametrize("machine", [("--profile", "m-series-512g", "--simulate"), ()])
def test_saving_keeps_settings_that_have_no_effect_here(tmp_path, machine):
    budget = 400 if machine else 0.5
    flags = ("--gpu-memory-utilization-gb", budget, "--wired-limit", "100M", "--no-paged-attention")
    launch("profiles", "save", tmp_path / "p.toml", *machine, *flags)
    saved = tomllib.loads((tmp_path / "p.toml").read_text())
    assert saved["memory"] == {"budget_gib": budget, "wired_limit": "100MiB"}
    assert saved["fast"] == {"paged_attention": False}
