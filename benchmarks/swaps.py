"""Swap two models that fit only one at a time, under load, and watch the footprint from outside.

    python benchmarks/swaps.py [--swaps 200] [--model FOLDER]

Both names serve the same model, by default a small random one. The budget is too small for two of
its engines. It exits 1 if the footprint passed the budget, or if a request failed.
"""

import argparse
import json
import os
import random
import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx

from launcher import Plan, make_plan
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge, process_tree
from launcher.ipc.child import ask
from launcher.settings.sizes import GIB, MIB
from launcher.tuning.servers import own_server

NAMES = ("first", "second")
CLIENTS_PER_MODEL = 4
CONTEXT = 512
POLL_SECONDS = 0.02
PAUSE_SECONDS = 1.5  # between a client's bursts


@dataclass
class Stats:
    peak_bytes: int = 0
    most_engines: int = 0
    readings: int = 0
    outcomes: Counter[int] = field(default_factory=Counter)
    seconds: list[float] = field(default_factory=list)


def tight_plan(model: str) -> Plan:
    """Return a plan whose budget gives one engine a third more than it needs, so two cannot fit."""
    settings = {f"models.{name}.name": model for name in NAMES}
    settings |= {"kv.max_context": CONTEXT, "server.queue_memory": "16MiB"}
    settings |= {"server.grammar_memory": "16MiB"}
    ample = make_plan(settings, discover_config=False)
    assert ample.lineup
    needed = ample.fit.budget_bytes - ample.fit.spare_bytes(CONTEXT)
    budget = ample.budget.bytes - ample.lineup.room_bytes + needed * 4 // 3
    plan = make_plan(settings | {"memory.budget_gib": budget / GIB}, discover_config=False)
    assert plan.lineup and all(len(group) == 1 for group in plan.lineup.together)
    return plan


def watch(plan: Plan, stats: Stats, stop_watching: threading.Event) -> None:
    """Record the peak footprint of this process's descendants, and the most engines at once."""
    gauge = make_gauge(plan.hardware, this_host({}))
    while not stop_watching.wait(POLL_SECONDS):
        _, *pids = process_tree(os.getpid())
        stats.peak_bytes = max(stats.peak_bytes, gauge(pids).footprint_bytes or 0)
        stats.most_engines = max(stats.most_engines, len(pids) - 1)
        stats.readings += 1


def send_requests(
    http: httpx.Client, number: int, stats: Stats, stop_sending: threading.Event
) -> None:
    """Act as one client: send requests to one of the models, pausing before half of them."""
    rng = random.Random(number)
    name = NAMES[number % len(NAMES)]
    while not stop_sending.wait(PAUSE_SECONDS if rng.random() < 0.5 else 0):
        prompt = [rng.randrange(256) for _ in range(rng.randrange(8, 200))]
        body = {"model": name, "prompt": prompt, "max_tokens": 8, "ignore_eos": True}
        began = time.monotonic()
        stats.outcomes[http.post("/v1/completions", json=body).status_code] += 1
        stats.seconds.append(time.monotonic() - began)


def count_swaps(http: httpx.Client) -> int:
    loads = re.findall(r"^launch_model_loads_total\S+ (\S+)", http.get("/metrics").text, re.M)
    return int(sum(map(float, loads))) - 1


def measure(model: str, swaps: int) -> dict[str, float]:
    """Run clients until the models have been swapped `swaps` times, or a request fails."""
    plan = tight_plan(model)
    stats = Stats()
    stop_sending = threading.Event()
    stop_watching = threading.Event()
    threading.Thread(target=watch, args=(plan, stats, stop_watching), daemon=True).start()
    with (
        own_server(plan) as target,
        httpx.Client(base_url=target.client.url, timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(CLIENTS_PER_MODEL * len(NAMES)) as pool,
    ):
        began = time.monotonic()
        numbers = range(CLIENTS_PER_MODEL * len(NAMES))
        clients = [
            pool.submit(send_requests, http, number, stats, stop_sending) for number in numbers
        ]
        try:
            while count_swaps(http) < swaps and stats.outcomes.keys() <= {200}:
                time.sleep(0.25)
        finally:
            stop_sending.set()
        for client in clients:
            client.result()
        stop_watching.set()
        return {
            "swaps": count_swaps(http),
            "seconds": round(time.monotonic() - began),
            "requests": stats.outcomes.total(),
            "failed": stats.outcomes.total() - stats.outcomes[200],
            "median_request_seconds": round(median(stats.seconds), 1),
            "longest_request_seconds": round(max(stats.seconds), 1),
            "budget_mib": round(plan.budget.bytes / MIB, 1),
            "peak_footprint_mib": round(stats.peak_bytes / MIB, 1),
            "most_engines": stats.most_engines,
            "readings": stats.readings,
        }


def main() -> None:
    """Print the result as JSON, and exit 1 if a request failed or the budget was exceeded."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swaps", type=int, default=200)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    with TemporaryDirectory() as root:
        writer = "launcher.engine.entrypoints.model_writer"
        message = (Path(root), "float32")
        model = arguments.model or str(ask(writer, message, os.environ)[1])
        result = measure(model, arguments.swaps)
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["failed"] or not 0 < result["peak_footprint_mib"] <= result["budget_mib"]))


if __name__ == "__main__":
    main()
