"""Compare two ranks on this machine with one, and measure the link traffic for each token.

    python benchmarks/cluster.py --model MODEL [--split tensor] [--against-mlx-lm] [LAUNCH FLAGS]

All servers run at once on loopback, and their rounds alternate. N-gram drafts and the prompt cache
are off. The figures for other links are estimates: this run's time, plus their assumed delays.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import tomli_w
from prometheus_client.parser import text_string_to_metric_families

from launcher.checkpoint import fetch
from launcher.hardware.detect import declare
from launcher.planner import Planner
from launcher.settings.sizes import GIB
from launcher.tuning.client import Client
from launcher.tuning.servers import free_ports
from launcher.tuning.workloads import BenchRequest

ONE_RANK = "one rank"
TWO_RANKS = "two ranks"
MLX_LM = "mlx-lm on two ranks"
# Assumed for one TCP stream: bytes a second, and the seconds of a round trip.
LINKS = {"10 GbE": (1.1e9, 200e-6), "Thunderbolt": (2e9, 300e-6), "200 GbE": (5e9, 60e-6)}


class Servers(ExitStack):
    """The server processes of a run, each with a log file. Leaving the context kills them."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.logs = dict[subprocess.Popen[bytes], Path]()

    def start(self, *arguments: object, **variables: str) -> None:
        log = self.folder / f"{len(self.logs)}.log"
        command = [sys.executable, "-m", *map(str, arguments)]
        file = self.enter_context(log.open("w"))
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | variables)
        self.logs[self.enter_context(process)] = log
        self.callback(process.kill)

    def wait_for(self, client: Client, deadline: float) -> None:
        while client.get("/health")[0] != 200:
            if time.monotonic() > deadline or any(
                process.poll() is not None for process in self.logs
            ):
                raise self.failure(f"{client.url} did not start")
            time.sleep(0.1)

    def failure(self, cause: str) -> SystemExit:
        return SystemExit(
            "\n--\n".join([cause, *(log.read_text()[-3000:] for log in self.logs.values())])
        )


def start_ours(
    servers: Servers, options: argparse.Namespace, flags: list[str]
) -> dict[str, Client]:
    """Start a one-rank server and a two-rank cluster, and return a client for each."""
    planner = Planner.gather(discover_config=False)
    profile = servers.folder / "machine.toml"
    gib = options.budget_gib or round(planner.hardware.pool_bytes / GIB / 4, 1)
    hardware = declare(planner.hardware).model_dump(exclude_none=True)
    tables = {"hardware": hardware, "memory": {"budget_gib": gib}}
    profile.write_text(tomli_w.dumps({"extends": planner.profile.name, **tables}))
    single_port, cluster_port, *node_ports = free_ports(4)
    launch = ["launcher", "--no-config", "--profile", profile, "--model", options.model]
    launch += ["--parallel", options.clients, "--lookup-tokens", 0, "--no-prompt-cache", *flags]
    cluster = ["--nodes", ",".join(f"127.0.0.1:{port}" for port in node_ports)]
    cluster += ["--split", options.split, "--batches-in-flight", options.batches_in_flight]
    servers.start(*launch, "--port", single_port)
    for rank in range(2):
        servers.start(*launch, *cluster, "--rank", rank, "--port", cluster_port)
    print(f"{planner.hardware.name} ({planner.hardware.backend.name}), {gib:g} GiB for each rank")
    return {
        ONE_RANK: Client(f"http://127.0.0.1:{single_port}"),
        TWO_RANKS: Client(f"http://127.0.0.1:{cluster_port}"),
    }


def start_mlx_lm(servers: Servers, model: str) -> Client:
    """Start mlx_lm.server on two ranks. For most models it supports only tensor parallelism."""
    port, *ring = free_ports(3)
    hosts = servers.folder / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{ring_port}"] for ring_port in ring]))
    folder = Path(model).resolve() if Path(model).exists() else fetch(model)
    for rank in range(2):
        command = ["mlx_lm", "server", "--model", folder, "--host", "127.0.0.1", "--port", port]
        servers.start(*command, MLX_RANK=str(rank), MLX_HOSTFILE=str(hosts))
    return Client(f"http://127.0.0.1:{port}", model="default_model")


def rate(servers: Servers, client: Client, requests: list[BenchRequest], seed: str) -> float:
    """Send the requests at once, and return the tokens per second."""
    samples, seconds = client.burst(requests, seed)
    if failed := [sample.detail for sample in samples if sample.outcome != "ok"]:
        raise servers.failure(failed[0])
    return sum(sample.tokens for sample in samples) / seconds


def counters(client: Client) -> list[float]:
    """Return the server's link counters, followed by its count of completion tokens."""
    families = {
        family.name: family for family in text_string_to_metric_families(client.get("/metrics")[1])
    }
    names = ("link_transfers", "link_bytes", "order_bytes", "link_wait_microseconds")
    names += ("completion_tokens",)
    return [families[f"launch_{name}"].samples[0].value for name in names]


def report_traffic(servers: Servers, client: Client, tokens: int, split: str) -> None:
    """Print the link traffic for each token of one decoding sequence, and estimates for LINKS.

    Between two ranks, an all-reduce is one round trip, and so is a pass through the pipeline.
    """
    before = counters(client)
    step_seconds = 1 / rate(servers, client, [BenchRequest(1, tokens)], "traffic")
    transfers, tensor_bytes, order_bytes, wait_microseconds, num_tokens = (
        new - old for old, new in zip(before, counters(client), strict=True)
    )
    trips = transfers / num_tokens + (0.5 if split == "tensor" else 0)
    print(
        f"for each token: {tensor_bytes / num_tokens:,.0f} bytes of tensors, "
        f"{order_bytes / num_tokens:,.0f} of orders, "
        f"{trips:.1f} round trips; {1000 * step_seconds:.2f} ms on loopback"
    )
    if wait_microseconds:
        wait_ms = wait_microseconds / num_tokens / 1000
        print(f"  of that, rank 0 waits {wait_ms:.2f} ms for rank 1's pass and tensor")
    for name, (bandwidth, round_trip) in LINKS.items():
        extra_seconds = trips * round_trip + (tensor_bytes + order_bytes) / num_tokens / bandwidth
        speed = 1 / (step_seconds + extra_seconds)
        print(f"  estimate for {name}: {1000 * extra_seconds:.2f} ms more, {speed:.1f} tok/s")


def main() -> None:
    """Start the servers, compare their throughput, and report the traffic."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--split", default="pipeline")
    parser.add_argument("--batches-in-flight", default="auto")
    parser.add_argument("--budget-gib", type=float, help="default: a quarter of the pool")
    parser.add_argument("--against-mlx-lm", action="store_true")
    for name, default in (("clients", 8), ("prompt-tokens", 256), ("max-tokens", 128)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--start-seconds", type=float, default=240)
    options, flags = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
    began = time.monotonic()
    with TemporaryDirectory() as folder, Servers(Path(folder)) as servers:
        clients = start_ours(servers, options, flags)
        for client in clients.values():
            servers.wait_for(client, began + options.start_seconds)
        plan = json.loads(clients[TWO_RANKS].get("/v1/plan")[1])
        shown = ("cluster.batches", "fast.compiled_decode", "fast.paged_attention")
        values = {key: plan["settings"][key]["value"] for key in shown}
        layers = [len(node["layers"] or ()) for node in plan["nodes"]]
        print(
            f"started in {time.monotonic() - began:.0f} s: {layers=}, {values}", *plan["warnings"]
        )

        def compare(clients: dict[str, Client], count: int) -> dict[str, float]:
            """Return each server's median tok/s for `count` requests at once, after a warm-up."""
            requests = [BenchRequest(options.prompt_tokens, options.max_tokens)] * count
            rounds = [
                [
                    rate(servers, client, requests, f"{count} {number}")
                    for client in clients.values()
                ]
                for number in range(1 + options.rounds)
            ]
            return dict(zip(clients, map(median, zip(*rounds[1:], strict=True)), strict=True))

        for count in (options.clients, 1):
            rates = compare(clients, count)
            listed = ", ".join(f"{label} {speed:.1f}" for label, speed in rates.items())
            ratio = rates[TWO_RANKS] / rates[ONE_RANK]
            print(f"{count} at once: {listed} tok/s; ratio {ratio:.2f}")
        report_traffic(servers, clients[TWO_RANKS], options.max_tokens, options.split)
        if options.against_mlx_lm:  # last, since its ranks exchange sums even when idle
            mlx_lm_client = start_mlx_lm(servers, options.model)
            servers.wait_for(mlx_lm_client, time.monotonic() + options.start_seconds)
            for count in (options.clients, 1):
                rates = compare({MLX_LM: mlx_lm_client}, count)
                print(f"{count} at once: {MLX_LM} {rates[MLX_LM]:.1f} tok/s")


if __name__ == "__main__":
    main()
