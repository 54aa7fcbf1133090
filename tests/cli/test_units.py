"""The example launchd and systemd units. launchd's shell script is run with a stand-in `launch`."""

import configparser
import plistlib
import shlex
import subprocess

import pytest

from launcher.cli.main import launch
from launcher.engine.core.engine import FLUSH_SECONDS
from launcher.errors import DoesNotFit, SettingsError
from launcher.settings.declarations import DECLARATIONS
from tests.support.commands import ROOT, eventually

LAUNCHD_MAX_EXIT_SECONDS = 60
AGENT = plistlib.loads((ROOT / "examples/mlx-launcher.plist").read_bytes())
UNIT = configparser.ConfigParser(interpolation=None)
UNIT.read(ROOT / "examples/mlx-launcher.service")


def start_agent(home, script):
    """Run the launchd agent's command with `script` as `launch`, or with none installed."""
    for folder in (".local/bin", "Library/Logs"):
        (home / folder).mkdir(parents=True)
    if script:
        program = home / ".local/bin/launch"
        program.write_text(f"#!/bin/sh\n{script}")
        program.chmod(0o755)
    environ = {"HOME": str(home), "PATH": "/usr/bin:/bin"}
    return subprocess.Popen(AGENT["ProgramArguments"], env=environ)


def log_of(home):
    log = home / "Library/Logs/mlx-launcher.log"
    return log.read_text() if log.exists() else ""


@pytest.mark.parametrize(("status", "restarts"), [(0, False), (1, True), (2, False), (3, False)])
def test_launchd_restarts_only_what_a_restart_can_cure(tmp_path, status, restarts):
    home = tmp_path / "my home"
    agent = start_agent(home, f'echo "$@" >&2; exit {status}')
    assert AGENT["KeepAlive"] == {"SuccessfulExit": False}
    assert (agent.wait(60) != 0) == restarts
    assert log_of(home).startswith("serve --port 8080")


def test_a_missing_program_is_logged_and_not_retried(tmp_path):
    assert start_agent(tmp_path, None).wait(60) == 0
    assert ".local/bin/launch" in log_of(tmp_path)


def test_launchds_signal_reaches_the_server_and_the_shell_waits_for_it(tmp_path):
    script = "trap 'sleep 0.1; echo drained; exit' TERM; echo up\n"
    script += "for n in $(seq 600); do sleep 0.1; done"
    agent = start_agent(tmp_path, script)
    eventually(lambda: log_of(tmp_path))
    agent.terminate()
    assert (agent.wait(60), log_of(tmp_path)) == (0, "up\ndrained\n")


def test_systemd_does_not_restart_for_ever():
    final = {SettingsError.exit_status, DoesNotFit.exit_status}
    assert set(map(int, UNIT["Service"]["RestartPreventExitStatus"].split())) == final
    burst_seconds = UNIT.getint("Unit", "StartLimitBurst") * UNIT.getint("Service", "RestartSec")
    assert burst_seconds < UNIT.getint("Unit", "StartLimitIntervalSec")


@pytest.mark.parametrize(
    ("words", "exit_seconds"),
    [
        (shlex.split(UNIT["Service"]["ExecStart"]), UNIT.getint("Service", "TimeoutStopSec")),
        (AGENT["ProgramArguments"][3:], min(AGENT["ExitTimeOut"], LAUNCHD_MAX_EXIT_SECONDS)),
    ],
)
def test_a_unit_uses_real_flags_and_leaves_time_to_drain_and_to_save(words, exit_seconds):
    _, name, *arguments = words
    flags = dict(zip(arguments[::2], arguments[1::2], strict=True))
    assert launch.commands[name].make_context(name, arguments).args == []
    drain_seconds = float(
        flags.get("--drain-timeout", DECLARATIONS["server.drain_timeout"].default)
    )
    assert drain_seconds + FLUSH_SECONDS < exit_seconds
