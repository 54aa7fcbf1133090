"""Starting a server to measure, on loopback, and ending it."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from launcher.checkpoint import fetch_models
from launcher.errors import LaunchError
from launcher.ipc.child import Child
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
    port, merged = free_ports(1)[0], plan.merged
    for key, value in (
        ("server.host", "127.0.0.1"),
        ("server.port", port),
        ("prompt_cache.disk", 0),
    ):
        merged = merged.derive(key, value, "a private server for measuring")
    client = Client(f"http://127.0.0.1:{port}", plan.settings.server.api_key)
    with _running(OURS, "server.child", replace(plan, merged=merged), plan, client) as target:
        yield target


@contextmanager
def stock_server(plan: Plan) -> Iterator[Target]:
    """With its own defaults, and none of our variables."""
    port, folder = free_ports(1)[0], fetch_models(plan.settings)[0]
    arguments = ["--model", str(folder), "--host", "127.0.0.1", "--port", str(port)]
    if adapter := plan.settings.model.adapter:
        arguments += ["--adapter-path", adapter]
    if plan.settings.model.trust_remote_code:
        arguments.append("--trust-remote-code")
    client = Client(f"http://127.0.0.1:{port}", model="default_model")
    with _running(
        STOCK, "launcher.engine.entrypoints.stock_server", arguments, plan, client
    ) as target:
        yield target


@contextmanager
def _running(
    label: str, module: str, order: object, plan: Plan, client: Client
) -> Iterator[Target]:
    began = time.monotonic()
    with (
        Child(module, plan.inherited) as child,
        Monitor(plan.hardware, child.process.pid) as monitor,
    ):
        try:
            child.send(order)
            while client.get("/health")[0] != 200:
                child.check()
                time.sleep(0.1)
        except LaunchError as error:
            raise LaunchError(f"The {label} server did not start: {error}") from None
        yield Target(label, client, monitor, time.monotonic() - began)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
