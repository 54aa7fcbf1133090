"""How each command handles [models], and another `launch` that is running."""

import json
import tomllib

import pytest

from launcher.instances import find_instances
from tests.support.commands import environment, launch, serving
from tests.support.plans import MACHINE

pytestmark = pytest.mark.e2e


TIGHT = "memory.budget_gib = 0.3\n"


@pytest.fixture
def profile(tiny, tmp_path):
    """Return a writer of a two-model profile. `head` goes on top, `first` in the first table."""

    def write(head="", first=""):
        path = tmp_path / "two.toml"
        path.write_text(
            f'extends = "cpu"\n{head}[models.one]\nname = "{tiny()}"\n{first}\n'
            f'[models.two]\nname = "{tiny("sliding")}"\nkv.max_context = 300\n'
        )
        return path

    return write


def test_explain_and_check_show_what_fits_together(profile):
    lines = launch("explain", "--profile", profile(), "--simulate").stdout.splitlines()
    assert lines[0] == "The models fit. Loaded at once: one + two."
    assert [line.split()[-7:-6] + line.split()[-1:] for line in lines[3:5]] == [
        ["4,096", "two"],
        ["300", "one"],
    ]
    checked = json.loads(launch("check", "--json", "--strict", profile()).stdout)
    assert (checked["ok"], checked["problems"]) == (True, [])
    assert [notice["message"] for notice in checked["notices"]] == [
        "These fit together: one with 4,096 tokens, two with 300 tokens."
    ]


@pytest.mark.parametrize("command", [["explain", "--profile"], ["serve", "--profile"], ["check"]])
def test_a_pinned_model_that_leaves_no_room_exits_3(profile, command):
    done = launch(*command, profile(TIGHT, "pinned = true"))
    assert done.returncode == 3
    assert "one (pinned) and two do not fit together" in done.stdout + done.stderr


def test_commands_for_one_model_say_which_they_take(profile, tiny):
    default = launch("export", "mlx-lm", "--profile", profile())
    assert str(tiny()) in default.stdout and "Using only one, the default" in default.stderr
    chosen = launch("export", "mlx-lm", "--profile", profile(), "--only", "two")
    assert str(tiny("sliding")) in chosen.stdout and "Using only" not in chosen.stderr
    unknown = launch("bench", "--profile", profile(), "--only", "three")
    assert (unknown.returncode, "Use one of one, two." in unknown.stderr) == (2, True)


def test_a_tuned_profile_keeps_the_settings_of_its_table(profile, tiny, tmp_path):
    small = ("--prompt-tokens", 20, "--max-tokens", 4, "--clients", 1, "--time-limit", 20)
    output = tmp_path / "tuned.toml"
    done = launch("tune", "--profile", profile(), "--only", "two", "--output", output, *small)
    assert done.returncode == 0, done.stderr
    tuned = tomllib.loads(output.read_text())
    assert (tuned["model"]["name"], tuned["kv"]) == (str(tiny("sliding")), {"max_context": 300})


def test_another_launch_is_noticed_while_it_lives(tiny, tmp_path):
    env = {"XDG_STATE_HOME": str(tmp_path)}

    def warnings(*flags):
        return " ".join(json.loads(launch("explain", "--json", *flags, env=env).stdout)["warnings"])

    with serving(tiny(), "--gpu-memory-utilization", 0.6, env=env) as first:
        notice = f"(pid {first.process.pid}, port {first.http.base_url.port})"
        crowded = warnings("--gpu-memory-utilization", 0.41)
        assert notice in crowded and ", more than the pool of " in crowded
        assert notice not in warnings("--gpu-memory-utilization", 0.4) + warnings("--simulate")
        assert notice in launch("doctor", env=env).stdout
        with serving(tiny(), env=env) as second:
            assert notice in second.log
    assert len([*tmp_path.rglob("*.json")]) == 2  # both were killed
    assert find_instances(MACHINE, environment(env)) == []
    assert not [*tmp_path.rglob("*.json")]
