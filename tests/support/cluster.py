"""Clusters of real processes on loopback."""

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
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def write_cluster(folder, model, budgets, extends="cpu", cluster=(), **tables):
    """A profile with a node for each budget, which is in GiB or a node's whole table."""
    nodes = [
        {"address": address, **(each if isinstance(each, dict) else {"budget_gib": each})}
        for address, each in zip(free_addresses(len(budgets)), budgets, strict=True)
    ]
    document = {"extends": extends, "model": {"name": str(model)}, **tables}
    document["cluster"] = {"nodes": nodes, **dict(cluster)}
    (path := Path(folder, "cluster.toml")).write_text(tomli_w.dumps(document))
    return path


@contextmanager
def engines(profile, overrides=None, change=lambda plan: plan, child=WORKER):
    """Only each rank's engine process, which is much quicker to start. It yields rank 0's."""
    count = len(plan_for(profile=profile).cluster.nodes)
    with ExitStack() as stack:
        children = []
        for rank in range(count):
            plan = change(
                plan_for(None, {"cluster.rank": rank, **(overrides or {})}, profile=profile)
            )
            folders = fetch_models(plan.settings, plan.fit.model_spec.files)
            words = None if rank else Processor(folders[0], plan.fit.model_spec, False).vocabulary
            environ = environment(plan.engine_environ | {"TEST_CLUSTER_PROFILE": str(profile)})
            children.append(stack.enter_context(Child(child, environ)))
            children[-1].send(Start(EngineConfig.from_plan(plan), folders, words))
        yield Lead(children[0])


class Lead:
    def __init__(self, child):
        self.child, self.stats = child, None
        while not isinstance(message := child.receive(600), EngineInfo):
            pass
        self.readback = message

    def run(self, requests, cancelled=()):
        """Each request's outputs. Those that are `cancelled` are so at their third token."""
        self.child.send(Submit(requests))
        outputs, open_ids = {r.id: [] for r in requests}, {r.id for r in requests}
        while open_ids:
            update = self.child.receive(600)
            self.stats = update.stats or self.stats
            for output in (each for each in update.outputs if each.request_id in open_ids):
                (own := outputs[output.request_id]).append(output)
                if cancels := output.request_id in cancelled and len(own) == 3:
                    self.child.send(Cancel(output.request_id))
                if cancels or output.is_last:
                    open_ids.remove(output.request_id)
        return outputs


@dataclass
class Cluster:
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
        """Rank 0's status code and body, with a 0 while it does not listen."""
        try:
            response = self[0].get("/health")
        except httpx.TransportError:
            return 0, ""
        return response.status_code, response.text

    def wait_until_ready(self):
        def ready():
            ended = [each.log for each in self.ranks.values() if each.process.poll() is not None]
            assert not ended, ended
            return self.health()[0] == 200

        eventually(ready, 240)

    def wait_for_health(self, pattern, seconds=120):
        return eventually(
            lambda: re.search(pattern, (found := self.health())[1]) and found, seconds
        )

    def kill(self, server):
        with suppress(psutil.Error):
            for each in [*psutil.Process(server.process.pid).children(), server.process]:
                each.kill()
        server.process.wait()


@contextmanager
def clustered(profile, ranks=0, *arguments, env=None):
    """It starts so many ranks, the last first, and waits until they serve."""
    cluster = Cluster(profile, env or {})
    try:
        for rank in reversed(range(ranks)):
            cluster.start(rank, *arguments)
        if ranks:
            cluster.wait_until_ready()
        yield cluster
        for each in cluster.started:
            assert "Traceback" not in each.log, each.log
    finally:
        for each in cluster.started:
            if each.process.poll() is None:
                cluster.kill(each)
