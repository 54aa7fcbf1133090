"""Write a systemd or launchd user unit for a command, and start or stop it."""

import os
import plistlib
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import DoesNotFit, LaunchError, SettingsError

NAME = "mlx-launcher"
# A restart cures neither bad settings nor a model that does not fit.
_FINAL_STATUSES = (SettingsError.exit_status, DoesNotFit.exit_status)
_STOP_MARGIN_SECONDS = 40  # after draining, saving the prompt cache may take 30


@dataclass(frozen=True)
class Program:
    """What a unit runs. None of it is secret."""

    command: Sequence[str]
    variables: Mapping[str, str]
    drain_seconds: float

    @property
    def stop_seconds(self) -> int:
        return round(self.drain_seconds) + _STOP_MARGIN_SECONDS


class ServiceManager(ABC):
    """The system's manager of a user's services."""

    max_drain_seconds = float("inf")
    unit_path: Path
    log_hint: str  # where the server's messages go
    login_hint: str  # when the service runs

    @abstractmethod
    def unit(self, program: Program) -> str: ...

    @abstractmethod
    def check_available(self) -> None:
        """Raise if this user has no manager to talk to."""

    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def start(self) -> None:
        """Start the unit that was just written, now and at every login."""

    @abstractmethod
    def stop(self) -> None:
        """Stop the unit, wait for its end, and keep it from starting again."""


class Systemd(ServiceManager):
    """Linux's manager."""

    log_hint = f"Its log: journalctl --user -u {NAME}"
    login_hint = (
        "It starts when you log in, and ends when you log out. To run it from boot: "
        'sudo loginctl enable-linger "$USER"'
    )

    def __init__(self, environ: Mapping[str, str]) -> None:
        config_home = Path(environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.unit_path = config_home / "systemd" / "user" / f"{NAME}.service"

    def unit(self, program: Program) -> str:
        """Return the unit. It sets no MemoryMax: on GB10 a cgroup does not see the GPU's memory."""
        assignments = (f"{name}={value}" for name, value in program.variables.items())
        lines = [
            "# Written by `launch service install`, which replaces it when run again.",
            "[Unit]",
            f"Description={NAME}",
            "StartLimitIntervalSec=600",
            "StartLimitBurst=5",
            "",
            "[Service]",
            "Type=exec",
            # The colon keeps systemd from expanding a $ in a path.
            f"ExecStart=:{' '.join(map(_systemd_quote, program.command))}",
            *(f"Environment={_systemd_quote(assignment)}" for assignment in assignments),
            "Restart=on-failure",
            "RestartSec=10",
            f"RestartPreventExitStatus={' '.join(map(str, _FINAL_STATUSES))}",
            "KillMode=mixed",
            f"TimeoutStopSec={program.stop_seconds}",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "\n".join(lines) + "\n"

    def check_available(self) -> None:
        _run("systemctl", "--user", "daemon-reload")

    def is_running(self) -> bool:
        return _run("systemctl", "--user", "is-active", NAME, check=False) is not None

    def start(self) -> None:
        _run("systemctl", "--user", "daemon-reload")
        _run("systemctl", "--user", "reset-failed", NAME, check=False)  # clears the start limit
        _run("systemctl", "--user", "enable", "--now", str(self.unit_path))

    def stop(self) -> None:
        _run("systemctl", "--user", "disable", "--now", NAME)


class Launchd(ServiceManager):
    """macOS's manager."""

    label = f"local.{NAME}"
    max_drain_seconds = 60 - _STOP_MARGIN_SECONDS  # it gives an agent 60 s at most to exit
    login_hint = "It starts whenever you log in on this Mac's screen."

    # launchd restarts after every failure, so a shell reports as success those that are final, and
    # a missing program (126, 127).
    _SCRIPT = "\n".join(
        [
            "trap 'kill $!; wait $!; exit 0' TERM",
            '"$@" &',
            "wait $!",
            f"case $? in 0|{'|'.join(map(str, _FINAL_STATUSES))}|126|127) exit 0;; esac",
            "exit 1",
        ]
    )

    def __init__(self) -> None:
        library = Path.home() / "Library"
        self.unit_path = library / "LaunchAgents" / f"{NAME}.plist"
        self.log_path = library / "Logs" / f"{NAME}.log"
        self.log_hint = f"Its log: {self.log_path}"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{self.label}"

    def unit(self, program: Program) -> str:
        properties = {
            "Label": self.label,
            "ProgramArguments": ["/bin/sh", "-c", self._SCRIPT, NAME, *program.command],
            "EnvironmentVariables": dict(program.variables),
            "StandardOutPath": str(self.log_path),
            "StandardErrorPath": str(self.log_path),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ThrottleInterval": 30,
            "ExitTimeOut": program.stop_seconds,
            "ProcessType": "Interactive",  # other kinds are throttled
        }
        return plistlib.dumps(properties, sort_keys=False).decode()

    def check_available(self) -> None:
        _run("launchctl", "print", self._domain)

    def is_running(self) -> bool:
        return "\tpid = " in (self._description() or "")

    def start(self) -> None:
        _run("launchctl", "enable", self._target)
        _run("launchctl", "bootstrap", self._domain, str(self.unit_path))
        _run("launchctl", "kickstart", self._target)  # returns once there is a process

    def stop(self) -> None:
        _run("launchctl", "bootout", self._target, check=False)  # it may not be loaded
        deadline = time.monotonic() + self.max_drain_seconds + 2 * _STOP_MARGIN_SECONDS
        while self._description() is not None:  # bootout may return before the process ends
            if time.monotonic() > deadline:
                raise LaunchError(f"It did not stop. Try `launchctl bootout {self._target}`.")
            time.sleep(0.25)

    def _description(self) -> str | None:
        return _run("launchctl", "print", self._target, check=False)


def this_manager() -> ServiceManager:
    return Launchd() if sys.platform == "darwin" else Systemd(os.environ)


def _systemd_quote(word: str) -> str:
    """Quote one word of a unit file, in which % begins a specifier and \\ a C escape."""
    escapes = {code: f"\\x{code:02x}" for code in range(32)}
    escapes |= {ord("\\"): "\\\\", ord('"'): '\\"', ord("%"): "%%"}
    return f'"{word.translate(escapes)}"'


def _run(*command: str, check: bool = True) -> str | None:
    """Return a manager's output. If it fails, raise, or without `check` return None."""
    fix = "`launch service print` shows the files, for another way of starting them."
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise LaunchError(f"Cannot run {command[0]}: {error.strerror}. {fix}") from None
    if done.returncode and check:
        cause = " ".join(done.stderr.split()).rstrip(".") or f"status {done.returncode}"
        raise LaunchError(f"`{' '.join(command)}` failed: {cause}. {fix}")
    return None if done.returncode else done.stdout
