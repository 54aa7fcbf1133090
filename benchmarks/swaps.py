"""Two models that fit only one at a time, under load, with the footprint read from outside.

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

NAMES, CLIENTS_EACH, CONTEXT = ("first", "second"), 4, 512
POLL_SECONDS = 0.02
PAUSE_SECONDS = 1.5  # between a client's bursts


@dataclass
class Tally:
    peak_bytes: int = 0
    most_engines: int = 0
    readings: int = 0
    outcomes: Counter[int] = field(default_factory=Counter)
    seconds: list[float] = field(default_factory=list)


def tight_plan(model: str) -> Plan:
    """The budget leaves an engine a third more than it needs."""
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


def watch(plan: Plan, tally: Tally, over: threading.Event) -> None:
    gauge = make_gauge(plan.hardware, this_host({}))
    while not over.wait(POLL_SECONDS):
        _, *pids = process_tree(os.getpid())
        tally.peak_bytes = max(tally.peak_bytes, gauge(pids).footprint_bytes or 0)
        tally.most_engines = max(tally.most_engines, len(pids) - 1)
        tally.readings += 1


def keep_asking(http: httpx.Client, number: int, tally: Tally, done: threading.Event) -> None:
    chance, name = random.Random(number), NAMES[number % len(NAMES)]
    while not done.wait(PAUSE_SECONDS * (chance.random() < 0.5)):
        prompt = [chance.randrange(256) for _ in range(chance.randrange(8, 200))]
        body = {"model": name, "prompt": prompt, "max_tokens": 8, "ignore_eos": True}
        began = time.monotonic()
        tally.outcomes[http.post("/v1/completions", json=body).status_code] += 1
        tally.seconds.append(time.monotonic() - began)


def count_swaps(http: httpx.Client) -> int:
    loads = re.findall(r"^launch_model_loads_total\S+ (\S+)", http.get("/metrics").text, re.M)
    return int(sum(map(float, loads))) - 1


def measure(model: str, swaps: int) -> dict[str, float]:
    plan, tally = tight_plan(model), Tally()
    done, over = threading.Event(), threading.Event()
    threading.Thread(target=watch, args=(plan, tally, over), daemon=True).start()
    with (
        own_server(plan) as target,
        httpx.Client(base_url=target.client.url, timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(CLIENTS_EACH * len(NAMES)) as pool,
    ):
        began, numbers = time.monotonic(), range(CLIENTS_EACH * len(NAMES))
        clients = [pool.submit(keep_asking, http, number, tally, done) for number in numbers]
        try:
            while count_swaps(http) < swaps and tally.outcomes.keys() <= {200}:
                time.sleep(0.25)
        finally:
            done.set()
        for client in clients:
            client.result()
        over.set()
        return {
            "swaps": count_swaps(http),
            "seconds": round(time.monotonic() - began),
            "requests": tally.outcomes.total(),
            "failed": tally.outcomes.total() - tally.outcomes[200],
            "median_request_seconds": round(median(tally.seconds), 1),
            "longest_request_seconds": round(max(tally.seconds), 1),
            "budget_mib": round(plan.budget.bytes / MIB, 1),
            "peak_footprint_mib": round(tally.peak_bytes / MIB, 1),
            "most_engines": tally.most_engines,
            "readings": tally.readings,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swaps", type=int, default=200)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    with TemporaryDirectory() as root:
        writer, order = "launcher.engine.entrypoints.model_writer", (Path(root), "float32")
        model = arguments.model or str(ask(writer, order, os.environ)[1])
        result = measure(model, arguments.swaps)
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["failed"] or not 0 < result["peak_footprint_mib"] <= result["budget_mib"]))


if __name__ == "__main__":
    main()
