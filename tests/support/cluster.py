"""Run clusters of real processes on loopback."""

import re
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil
import tomli_w

from launcher.checkpoint import fetch_models
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.messages import Cancel, Start, Submit
from launcher.engine.protocol.stats import EngineInfo
from launcher.ipc.child import Child
from launcher.text.processor import Processor
from tests.support.commands import LAUNCH, Server, environment, eventually
from tests.support.plans import plan_for

WORKER = "launcher.engine.entrypoints.worker"


def free_addresses(count):
    """Return so many distinct loopback addresses whose ports are free now."""
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def write_cluster(folder, model, budgets, extends="cpu", cluster=(), **tables):
    """Write a profile with one node for each budget: a number of GiB, or a node's whole table."""
    nodes = [
        {"address": address, **(budget if isinstance(budget, dict) else {"budget_gib": budget})}
        for address, budget in zip(free_addresses(len(budgets)), budgets, strict=True)
    ]
    document = {"extends": extends, "model": {"name": str(model)}, **tables}
    document["cluster"] = {"nodes": nodes, **dict(cluster)}
    path = Path(folder, "cluster.toml")
    path.write_text(tomli_w.dumps(document))
    return path


@contextmanager
def engines(profile, overrides=None, change=lambda plan: plan, child=WORKER):
    """Start only the ranks' engine processes, and yield a client of rank 0.

    That is much quicker than starting `launch`. `change` edits each rank's plan.
    """
    count = len(plan_for(profile=profile).cluster.nodes)
    with ExitStack() as stack:
        children = []
        for rank in range(count):
            plan = change(
                plan_for(None, {"cluster.rank": rank, **(overrides or {})}, profile=profile)
            )
            folders = fetch_models(plan.settings, plan.fit.model_spec.files)
            vocabulary = (
                None if rank else Processor(folders[0], plan.fit.model_spec, False).vocabulary
            )
            environ = environment(plan.engine_environ | {"TEST_CLUSTER_PROFILE": str(profile)})
            children.append(stack.enter_context(Child(child, environ)))
            children[-1].send(Start(EngineConfig.from_plan(plan), folders, vocabulary))
        yield DriverClient(children[0])


class DriverClient:
    """Talks to rank 0's engine process as a server would. Creating it waits for the engine."""

    def __init__(self, child):
        self.child = child
        self.stats = None
        while not isinstance(message := child.receive(600), EngineInfo):
            pass
        self.engine_info = message

    def run(self, requests, cancelled=()):
        """Return the outputs by request id. Cancel the `cancelled` ids at their third token."""
        self.child.send(Submit(requests))
        outputs = {request.id: [] for request in requests}
        open_ids = set(outputs)
        while open_ids:
            update = self.child.receive(600)
            self.stats = update.stats or self.stats
            for output in update.outputs:
                if output.request_id not in open_ids:
                    continue
                outputs[output.request_id].append(output)
                cancels = output.request_id in cancelled and len(outputs[output.request_id]) == 3
                if cancels:
                    self.child.send(Cancel(output.request_id))
                if cancels or output.is_last:
                    open_ids.remove(output.request_id)
        return outputs


@dataclass
class Cluster:
    """The `launch` processes of a cluster. Index it by rank to get that rank's latest process."""

    profile: Path
    env: dict
    ranks: dict = field(default_factory=dict)
    started: list = field(default_factory=list)

    def __getitem__(self, rank):
        return self.ranks[rank]

    def start(self, rank, *arguments, env=None):
        log = self.profile.with_name(f"{len(self.started)}.log")
        options = ["--profile", self.profile, "--rank", rank, *arguments]
        if not rank:
            (address,) = free_addresses(1)
            options += ["--port", address.partition(":")[2]]
        with log.open("w") as file:
            variables = environment(self.env | (env or {}))
            process = subprocess.Popen([*LAUNCH, *map(str, options)], stderr=file, env=variables)
        self.ranks[rank] = server = Server(process, log)
        self.started.append(server)
        if not rank:
            server.url = f"http://{address}"
            server.http = httpx.Client(base_url=server.url, timeout=120, trust_env=False)
        return server

    def health(self):
        """Return the status and body of rank 0's /health. The status is 0 while nothing listens."""
        try:
            response = self[0].get("/health")
        except httpx.TransportError:
            return 0, ""
        return response.status_code, response.text

    def wait_until_ready(self):
        def ready():
            ended = [rank.log for rank in self.ranks.values() if rank.process.poll() is not None]
            assert not ended, ended
            return self.health()[0] == 200

        eventually(ready, 240)

    def wait_for_health(self, pattern, seconds=120):
        """Wait until the body of /health matches `pattern`, and return the status and the body."""

        def matching_health():
            status, body = self.health()
            return (status, body) if re.search(pattern, body) else None

        return eventually(matching_health, seconds)

    def kill(self, server):
        with suppress(psutil.Error):
            for process in [*psutil.Process(server.process.pid).children(), server.process]:
                process.kill()
        server.process.wait()


@contextmanager
def clustered(profile, ranks=0, *arguments, env=None):
    """Yield a `Cluster` after starting `ranks` ranks, the last first, and waiting for them."""
    cluster = Cluster(profile, env or {})
    try:
        for rank in reversed(range(ranks)):
            cluster.start(rank, *arguments)
        if ranks:
            cluster.wait_until_ready()
        yield cluster
        for server in cluster.started:
            assert "Traceback" not in server.log, server.log
    finally:
        for server in cluster.started:
            if server.process.poll() is None:
                cluster.kill(server)
