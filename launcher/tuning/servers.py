"""Start and stop the servers that a benchmark measures, on loopback."""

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
from launcher.tuning.pooling_client import client_type

OURS = "launch"
MLX_LM = "mlx-lm"


@dataclass(frozen=True)
class Target:
    """A server to measure. Only one that we started has a monitor and a start-up time."""

    label: str
    client: Client
    monitor: Monitor | None = None
    start_seconds: float | None = None


@contextmanager
def own_server(plan: Plan) -> Iterator[Target]:
    """Run our server from `plan` on a free loopback port, with the disk cache off."""
    plan.check_runs()
    fetch_models(plan.settings)
    port = free_ports(1)[0]
    resolved = plan.merged
    for key, value in (
        ("server.host", "127.0.0.1"),
        ("server.port", port),
        ("prompt_cache.disk", 0),
    ):
        resolved = resolved.derive(key, value, "a private server for measuring")
    url = f"http://127.0.0.1:{port}"
    client = client_type(plan.fit.model_spec.task)(url, plan.settings.server.api_key)
    with _run_server(OURS, "server.child", replace(plan, merged=resolved), plan, client) as target:
        yield target


@contextmanager
def mlx_lm_server(plan: Plan) -> Iterator[Target]:
    """Run mlx_lm.server on the plan's model, with its own defaults and none of our variables."""
    plan.check_generates("mlx-lm's server")
    port = free_ports(1)[0]
    folder = fetch_models(plan.settings)[0]
    arguments = ["--model", str(folder), "--host", "127.0.0.1", "--port", str(port)]
    if adapter := plan.settings.model.adapter:
        arguments += ["--adapter-path", adapter]
    if plan.settings.model.trust_remote_code:
        arguments.append("--trust-remote-code")
    client = Client(f"http://127.0.0.1:{port}", model="default_model")
    with _run_server(
        MLX_LM, "launcher.engine.entrypoints.stock_server", arguments, plan, client
    ) as target:
        yield target


@contextmanager
def _run_server(
    label: str, module: str, start_message: object, plan: Plan, client: Client
) -> Iterator[Target]:
    """Run `module` as a child, send it `start_message`, and yield once /health responds."""
    began = time.monotonic()
    with (
        Child(module, plan.inherited) as child,
        Monitor(plan.hardware, child.process.pid) as monitor,
    ):
        try:
            child.send(start_message)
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
