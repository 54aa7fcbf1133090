"""Starting a server to measure, on loopback, and ending it."""

import pickle
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from tempfile import TemporaryFile
from typing import IO

from launcher.checkpoint import fetch_models
from launcher.engine.children import spawn
from launcher.errors import LaunchError
from launcher.planning.plan import Plan
from launcher.tuning.client import Client
from launcher.tuning.monitor import Monitor

OURS, STOCK = "launch", "mlx-lm"


@dataclass(frozen=True)
class Target:
    label: str
    client: Client
    monitor: Monitor | None = None
    start_seconds: float | None = None


@contextmanager
def own_server(plan: Plan) -> Iterator[Target]:
    plan.check_runs()
    fetch_models(plan.settings)
    port, merged = _free_port(), plan.merged
    for key, value in (("server.host", "127.0.0.1"), ("server.port", port)):
        merged = merged.derive(key, value, "a private server for measuring")
    client = Client(f"http://127.0.0.1:{port}", plan.settings.server.api_key)
    order = pickle.dumps(replace(plan, merged=merged))
    with _running(OURS, spawn.command("server.child"), order, plan, client) as target:
        yield target


@contextmanager
def stock_server(plan: Plan) -> Iterator[Target]:
    """With its own defaults, and none of our variables."""
    port, folder = _free_port(), fetch_models(plan.settings)[0]
    arguments = ("--model", str(folder), "--host", "127.0.0.1", "--port", str(port))
    command = spawn.command("launcher.engine.children.stock_server", *arguments)
    client = Client(f"http://127.0.0.1:{port}", model="default_model")
    with _running(STOCK, command, b"", plan, client) as target:
        yield target


@contextmanager
def child_process(
    command: list[str], environ: Mapping[str, str], log: IO[bytes], share: Sequence[int] = ()
) -> Iterator[tuple["subprocess.Popen[bytes]", IO[bytes]]]:
    """A child that ends when its stdin closes. Ctrl-C does not reach it."""
    process = subprocess.Popen(
        command,
        env=environ,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        pass_fds=share,
        process_group=0,
    )
    assert process.stdin
    try:
        yield process, process.stdin
    finally:
        process.kill()
        with suppress(BrokenPipeError):
            process.stdin.close()
        process.wait()


def last_words(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else "it said nothing"


@contextmanager
def _running(
    label: str, command: list[str], order: bytes, plan: Plan, client: Client
) -> Iterator[Target]:
    began = time.monotonic()
    with (
        TemporaryFile() as log,
        child_process(command, plan.inherited, log) as (process, stdin),
        Monitor(plan.hardware, process.pid) as monitor,
    ):
        stdin.write(order)
        stdin.flush()
        while client.get("/health")[0] != 200:
            if process.poll() is not None:
                raise LaunchError(f"The {label} server did not start: {last_words(log)}")
            time.sleep(0.1)
        yield Target(label, client, monitor, time.monotonic() - began)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
