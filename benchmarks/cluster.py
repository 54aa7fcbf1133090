"""Two ranks on this machine against one, and what crosses the links for each token.

    python benchmarks/cluster.py --model MODEL [--split tensor] [--against-mlx-lm] [LAUNCH FLAGS]

All servers run at once on loopback, and their rounds alternate. Lookup and the prompt cache are
off. The figures for other links are estimates: this run's time, plus their assumed delays.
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

from launcher.checkpoint.locate import fetch
from launcher.hardware.detect import declare
from launcher.planner import Planner
from launcher.settings.sizes import GIB
from launcher.tuning.client import Client
from launcher.tuning.servers import free_ports
from launcher.tuning.workloads import BenchRequest

ONE, TWO, STOCK = "one rank", "two ranks", "mlx-lm on two ranks"
# Assumed for one TCP stream: bytes a second, and the seconds of a round trip.
LINKS = {"10 GbE": (1.1e9, 200e-6), "Thunderbolt": (2e9, 300e-6), "200 GbE": (5e9, 60e-6)}


class Servers(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.logs = folder, dict[subprocess.Popen[bytes], Path]()

    def start(self, *arguments: object, **variables: str) -> None:
        log = self.folder / f"{len(self.logs)}.log"
        command = [sys.executable, "-m", *map(str, arguments)]
        file = self.enter_context(log.open("w"))
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | variables)
        self.logs[self.enter_context(process)] = log
        self.callback(process.kill)

    def wait_for(self, client: Client, deadline: float) -> None:
        while client.get("/health")[0] != 200:
            if time.monotonic() > deadline or any(each.poll() is not None for each in self.logs):
                raise self.failure(f"{client.url} did not start")
            time.sleep(0.1)

    def failure(self, cause: str) -> SystemExit:
        return SystemExit(
            "\n--\n".join([cause, *(x.read_text()[-3000:] for x in self.logs.values())])
        )


def start_ours(
    servers: Servers, options: argparse.Namespace, flags: list[str]
) -> dict[str, Client]:
    machine, profile = Planner.gather(discover_config=False), servers.folder / "machine.toml"
    gib = options.budget_gib or round(machine.hardware.pool_bytes / GIB / 4, 1)
    hardware = declare(machine.hardware).model_dump(exclude_none=True)
    tables = {"hardware": hardware, "memory": {"budget_gib": gib}}
    profile.write_text(tomli_w.dumps({"extends": machine.profile.name, **tables}))
    one, two, *addresses = free_ports(4)
    launch = ["launcher", "--no-config", "--profile", profile, "--model", options.model]
    launch += ["--parallel", options.clients, "--lookup-tokens", 0, "--no-prompt-cache", *flags]
    cluster = ["--nodes", ",".join(f"127.0.0.1:{port}" for port in addresses)]
    cluster += ["--split", options.split, "--batches-in-flight", options.batches_in_flight]
    servers.start(*launch, "--port", one)
    for rank in range(2):
        servers.start(*launch, *cluster, "--rank", rank, "--port", two)
    print(f"{machine.hardware.name} ({machine.hardware.backend.name}), {gib:g} GiB for each rank")
    return {ONE: Client(f"http://127.0.0.1:{one}"), TWO: Client(f"http://127.0.0.1:{two}")}


def start_stock(servers: Servers, model: str) -> Client:
    """It splits by tensor, which is all that it has for most models."""
    port, *ring = free_ports(3)
    (hosts := servers.folder / "hosts.json").write_text(
        json.dumps([[f"127.0.0.1:{p}"] for p in ring])
    )
    folder = Path(model).resolve() if Path(model).exists() else fetch(model)
    for rank in range(2):
        command = ["mlx_lm", "server", "--model", folder, "--host", "127.0.0.1", "--port", port]
        servers.start(*command, MLX_RANK=str(rank), MLX_HOSTFILE=str(hosts))
    return Client(f"http://127.0.0.1:{port}", model="default_model")


def rate(servers: Servers, client: Client, asks: list[BenchRequest], seed: str) -> float:
    samples, seconds = client.burst(asks, seed)
    if failed := [sample.detail for sample in samples if sample.outcome != "ok"]:
        raise servers.failure(failed[0])
    return sum(sample.tokens for sample in samples) / seconds


def counters(client: Client) -> list[float]:
    families = {f.name: f for f in text_string_to_metric_families(client.get("/metrics")[1])}
    names = ("link_transfers", "link_bytes", "order_bytes", "link_wait_microseconds")
    names += ("completion_tokens",)
    return [families[f"launch_{name}"].samples[0].value for name in names]


def report_traffic(servers: Servers, client: Client, tokens: int, split: str) -> None:
    """Of one row that decodes. Between two ranks a sum is one round trip, and so is a pass."""
    before = counters(client)
    step = 1 / rate(servers, client, [BenchRequest(1, tokens)], "traffic")
    transfers, tensors, orders, waited, made = (
        b - a for a, b in zip(before, counters(client), strict=True)
    )
    trips = transfers / made + (split == "tensor") / 2
    print(
        f"for each token: {tensors / made:,.0f} bytes of tensors, {orders / made:,.0f} of orders, "
        f"{trips:.1f} round trips; {1000 * step:.2f} ms on loopback"
    )
    if waited:
        print(f"  of that, rank 0 waits {waited / made / 1000:.2f} ms for rank 1's pass and tensor")
    for name, (bandwidth, round_trip) in LINKS.items():
        more = trips * round_trip + (tensors + orders) / made / bandwidth
        print(f"  estimate for {name}: {1000 * more:.2f} ms more, {1 / (step + more):.1f} tok/s")


def main() -> None:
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
        plan = json.loads(clients[TWO].get("/v1/plan")[1])
        shown = ("cluster.batches", "fast.compiled_decode", "fast.paged_attention")
        values = {key: plan["settings"][key]["value"] for key in shown}
        layers = [len(node["layers"] or ()) for node in plan["nodes"]]
        print(
            f"started in {time.monotonic() - began:.0f} s: {layers=}, {values}", *plan["warnings"]
        )

        def compare(clients: dict[str, Client], count: int) -> dict[str, float]:
            asks = [BenchRequest(options.prompt_tokens, options.max_tokens)] * count
            rounds = [
                [rate(servers, client, asks, f"{count} {number}") for client in clients.values()]
                for number in range(1 + options.rounds)
            ]
            return dict(zip(clients, map(median, zip(*rounds[1:], strict=True)), strict=True))

        for count in (options.clients, 1):
            rates = compare(clients, count)
            listed = ", ".join(f"{label} {each:.1f}" for label, each in rates.items())
            print(f"{count} at once: {listed} tok/s; ratio {rates[TWO] / rates[ONE]:.2f}")
        report_traffic(servers, clients[TWO], options.max_tokens, options.split)
        if options.against_mlx_lm:  # last, since its ranks exchange sums even when idle
            stock = start_stock(servers, options.model)
            servers.wait_for(stock, time.monotonic() + options.start_seconds)
            for count in (options.clients, 1):
                print(f"{count} at once: {STOCK} {compare({STOCK: stock}, count)[STOCK]:.1f} tok/s")


if __name__ == "__main__":
    main()
