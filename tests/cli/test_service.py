"""`launch service`. No real manager is called: a stand-in runs the unit's command instead."""

import configparser
import os
import plistlib
import shlex
import shutil
import signal
import socket
import stat
import subprocess
import sys
from dataclasses import replace

import pytest
from click.testing import CliRunner

from launcher.cli import service, service_units
from launcher.cli.main import launch
from launcher.cli.running import RunningServer
from launcher.cli.service_units import Launchd, Program, Systemd
from launcher.engine.core.engine import FLUSH_SECONDS
from launcher.errors import SettingsError
from launcher.planner import Planner
from launcher.reports.explain import explain
from launcher.tuning.servers import free_ports
from tests.support.commands import ROOT
from tests.support.plans import MACHINE, size_here

KEY = 'hunter2 "$x'


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "my 100% $HOME"
    home.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / ".config"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr("launcher.planner.detect", lambda _: MACHINE)
    monkeypatch.setattr("launcher.planner.device_facts", lambda _: {})
    monkeypatch.setattr("launcher.planner.model_sizer", lambda _: size_here)
    return home


@pytest.fixture
def calls(home, monkeypatch):
    """Record what systemctl is asked to do, and take every server for ready."""
    calls = []
    monkeypatch.setattr(service, "this_manager", lambda: Systemd(os.environ))
    monkeypatch.setattr(service_units, "_run", lambda *words, check=True: calls.append(words[2]))
    monkeypatch.setattr(RunningServer, "is_starting", lambda _: False)
    return calls


def invoke(*words, env=None):
    return CliRunner().invoke(launch, ["service", *map(str, words)], env=env)


def systemd_command(text):
    unit = configparser.ConfigParser(strict=False)  # its interpolation undoes %% too
    unit.read_string(text)
    return shlex.split(unit["Service"]["ExecStart"].removeprefix(":"))


def values_of(plan):
    models = explain(plan)["models"]
    return {
        name: {key: row["value"] for key, row in model["settings"].items()}
        for name, model in models.items()
    }


def test_the_unit_makes_the_same_plan_and_only_its_owner_can_read_the_key(
    calls, home, tiny, tmp_path
):
    table = f'name = "{tiny()}"\nbatch.parallel = 7\nkv.bits = 8\naliases = ["x*"]\n'
    (tmp_path / "launch.toml").write_text(f'[models.a]\n{table}[models.b]\nname = "{tiny()}"')
    env = {"LAUNCH_SERVER__API_KEY": KEY, "LAUNCH_KV__MAX_CONTEXT": "512", "HF_TOKEN": "hf_x"}
    flags = {"batch.parallel": 3, "server.port": free_ports(1)[0]}
    wanted = Planner.gather(flags, environ=os.environ | env).plan()
    words = ["--parallel", 3, "--port", flags["server.port"]]
    printed = invoke("print", *words, env=env)
    installed = invoke("install", *words, env=env)
    assert installed.exit_code == 0 and calls[-1] == "enable"

    unit = (home / ".config/systemd/user/mlx-launcher.service").read_text()
    assert unit == printed.stdout
    assert not any(secret in printed.output + installed.output for secret in ("hunter2", "hf_x"))
    *command, config = systemd_command(unit)
    assert command == [sys.executable, "-P", "-m", "launcher", "serve", "--no-config", "--config"]
    assert stat.S_IMODE(os.stat(config).st_mode) == 0o600
    again = Planner.gather(config=config, discover_config=False, environ={}).plan()
    assert values_of(again) == values_of(wanted)
    assert again.settings.server.api_key == KEY


def test_installing_anew_keeps_the_key_and_uninstalling_removes_it(calls, home, tiny):
    words = ["install", tiny(), "--port", free_ports(1)[0]]
    assert invoke(*words, "--api-key", "hunter2").exit_code == 0
    config = home / ".config/mlx-launcher/service.toml"
    config.chmod(0o644)
    assert invoke(*words).exit_code == 0 and "disable" in calls
    assert "hunter2" in config.read_text() and stat.S_IMODE(config.stat().st_mode) == 0o600
    assert invoke("uninstall").exit_code == 0 and calls[-1] == "disable"
    assert not any(path.is_file() for path in home.rglob("*"))
    assert "No service is installed" in str(invoke("uninstall").exception)


def test_a_unit_that_the_user_wrote_is_never_lost(calls, tiny):
    unit = Systemd(os.environ).unit_path
    unit.parent.mkdir(parents=True)
    install = ["install", tiny(), "--port", free_ports(1)[0]]
    unit.write_text("first")
    assert "is kept as" in invoke(*install).stderr
    assert "is kept as" not in invoke(*install).stderr
    unit.write_text("second")
    assert invoke("uninstall").exit_code == 0
    assert [path.read_text() for path in sorted(unit.parent.iterdir())] == ["first", "second"]


def test_the_unit_names_the_compiler_that_the_plan_found(calls, tiny, monkeypatch):
    machine = replace(MACHINE, compiler="/opt/gcc/bin/g++")
    monkeypatch.setattr("launcher.planner.detect", lambda _: machine)
    assert 'Environment="CXX=/opt/gcc/bin/g++"' in invoke("print", tiny()).stdout


def test_nothing_is_written_for_a_server_that_could_not_start(calls, home, tiny):
    assert isinstance(invoke("install", tiny(), "--host", "0.0.0.0").exception, SettingsError)
    assert invoke("install", tiny(), "--gpu-memory-utilization-gb", 0.1).exception.exit_status == 3
    with socket.create_server(("127.0.0.1", 0)) as other:
        busy = invoke("install", tiny(), "--port", other.getsockname()[1])
    assert "already in use" in str(busy.exception)
    assert "enable" not in calls and not any(path.is_file() for path in home.rglob("*"))


def test_a_service_that_ends_at_once_is_reported(calls, tiny, monkeypatch):
    monkeypatch.setattr(RunningServer, "is_starting", lambda _: True)
    result = invoke("install", tiny(), "--port", free_ports(1)[0])
    assert "did not start. Its log: journalctl" in str(result.exception)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd's tools")
def test_systemd_accepts_the_unit(home, tmp_path):
    (home / "python").symlink_to(sys.executable)
    program = Program([str(home / "python"), "a\\b\n'c"], {"HF_HOME": str(home)}, 60)
    unit = tmp_path / "mlx-launcher.service"
    unit.write_text(Systemd({}).unit(program))
    env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    command = ["systemd-analyze", "--user", "verify", unit]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


def start_agent(script):
    """Run a launchd agent's command, with a shell script in the place of the server."""
    agent = plistlib.loads(Launchd().unit(Program(["/bin/sh", "-c", script], {}, 20)).encode())
    assert agent["KeepAlive"] == {"SuccessfulExit": False}
    return subprocess.Popen(agent["ProgramArguments"], stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("status", "restarts"), [(0, False), (1, True), (2, False), (3, False)])
def test_launchd_restarts_only_what_a_restart_can_cure(status, restarts):
    with start_agent(f"exit {status}") as agent:
        assert (agent.wait(60) != 0) == restarts


def test_launchds_signal_reaches_the_server_and_the_shell_waits_for_it():
    script = "trap 'sleep 0.1; echo drained; exit' TERM; echo up\n"
    with start_agent(script + "for n in $(seq 600); do sleep 0.1; done") as agent:
        assert agent.stdout.readline() == "up\n"
        agent.terminate()
        assert (agent.wait(60), agent.stdout.read()) == (0, "drained\n")


@pytest.mark.e2e
def test_launchds_command_serves_and_has_time_to_drain(home, tiny, monkeypatch):
    processes = []

    def launchctl(_, verb, *arguments, check=True):
        if verb == "bootstrap":
            with open(arguments[1], "rb") as file:
                agent = plistlib.load(file)
            env = agent["EnvironmentVariables"] | {"HOME": str(home), "PATH": "/usr/bin:/bin"}
            processes.append(subprocess.Popen(agent["ProgramArguments"], env=env, cwd="/"))
        if verb == "bootout":
            processes[0].send_signal(signal.SIGTERM)
        return "\tpid = 1" if processes and processes[0].poll() is None else None

    monkeypatch.setattr(service, "this_manager", Launchd)
    monkeypatch.setattr(service_units, "_run", launchctl)
    server = RunningServer("127.0.0.1", free_ports(1)[0], KEY)
    try:
        result = invoke("install", tiny(), "--port", server.port, "--api-key", KEY)
        assert f"Ready at {server.url}/v1" in result.stderr, result.exception
        drain_seconds = server.document("plan")["settings"]["server.drain_timeout"]["value"]
        agent = plistlib.loads(Launchd().unit_path.read_bytes())
        assert drain_seconds + FLUSH_SECONDS < agent["ExitTimeOut"] <= 60
        assert invoke("uninstall").exit_code == 0
        assert processes[0].poll() == 0
    finally:
        for process in processes:
            process.terminate()
