"""Swap models in and out under load, and watch the footprint from outside. Or time a swap's phases.

    python benchmarks/swaps.py [--swaps 200] [--model FOLDER [--model FOLDER]]
    python benchmarks/swaps.py --swaps 100 --pinned CHAT --pinned EMBEDDER --pinned RERANKER
    python benchmarks/swaps.py --swaps 6 --phases --model FOLDER

Two models take turns in a budget that is too small for both. `--model` names both, or each, and is
by default a small random one. With `--pinned`, those models stay loaded and busy, and one model
comes and goes beside them, so that their prompt caches borrow its share and return it. It exits 1
if the footprint passed the budget, or if a request failed.

`--phases` sends one request at a time, and prints how long each part of a swap takes.
"""

import argparse
import json
import os
import random
import re
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import psutil

from launcher import Plan, make_plan
from launcher.engine.scheduling.prompt_cache import MAX_ENTRIES
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.ipc.child import ask
from launcher.planning.ledger import PROMPT_CACHE
from launcher.planning.plan import ModelEntry
from launcher.settings.sizes import GIB, MIB
from launcher.tuning.servers import own_server
from server.models.policy import LINGER_SECONDS

NAMES = ("first", "second")
CLIENTS_PER_SWAPPED_MODEL = 4
CONTEXT = 512
POLL_SECONDS = 0.05
PAUSE_SECONDS = 1.5  # between a client's bursts
IDLE_SECONDS = 0.1  # after which a model beside pinned ones unloads
FILL_EVERY = 20  # so many loads apart, a pinned prompt cache is filled far into its loan
WORDS = ("river", "stone", "market", "winter", "engine", "paper", "garden", "signal")


@dataclass
class Stats:
    peak_bytes: int = 0
    peak_borrowed_bytes: int = 0  # the most by which a prompt cache passed its guaranteed limit
    most_engines: int = 0
    readings: int = 0
    outcomes: Counter[tuple[str, int]] = field(default_factory=Counter)  # by model and status
    seconds: list[float] = field(default_factory=list)

    @property
    def failed(self) -> int:
        return sum(count for (_, status), count in self.outcomes.items() if status != 200)


def tight_plan(swapped: Sequence[str], pinned: Sequence[str]) -> Plan:
    """Return a plan with a third more than the pinned models and one swapped model need."""
    settings: dict[str, Any] = {"server.queue_memory": "16MiB", "server.grammar_memory": "16MiB"}
    for name, model in zip(NAMES, swapped, strict=False):
        settings |= {f"models.{name}.name": model, f"models.{name}.kv.max_context": CONTEXT}
    for number, model in enumerate(pinned, 1):
        settings |= {f"models.pinned{number}.name": model, f"models.pinned{number}.pinned": True}
        settings["model.idle_timeout"] = IDLE_SECONDS

    def plan_with(**more: Any) -> tuple[Plan, tuple[ModelEntry, ...]]:
        plan = make_plan(settings | more, discover_config=False)
        assert plan.lineup
        return plan, plan.lineup.members

    ample, entries = plan_with()
    needed = {}
    for entry in entries:
        context = min(CONTEXT, entry.plan.fit.context_limit)
        settings[f"models.{entry.name}.kv.max_context"] = context
        needed[entry.name] = entry.plan.budget.bytes - entry.plan.fit.spare_bytes(context)
    if pinned:  # the shorter contexts lower the server's own memory
        ample, entries = plan_with()
    assert ample.lineup
    needed_bytes = sum(needed[entry.name] for entry in entries if entry.pinned)
    needed_bytes += max(needed[entry.name] for entry in entries if not entry.pinned)
    budget_bytes = ample.budget.bytes - ample.lineup.room_bytes + needed_bytes * 4 // 3
    plan, _ = plan_with(**{"memory.budget_gib": budget_bytes / GIB})
    assert plan.lineup
    if any(set(NAMES) <= set(group) for group in plan.lineup.together):
        sys.exit("The two models fit together. Choose two of about the same size.")
    return plan


def watch(plan: Plan, stats: Stats, stop_watching: threading.Event) -> None:
    """Record the peak footprint of this process's descendants, and the most engines at once."""
    gauge = make_gauge(plan.hardware, this_host({}))
    while not stop_watching.wait(POLL_SECONDS):
        processes = psutil.Process().children(recursive=True)
        pids = [process.pid for process in processes]
        stats.peak_bytes = max(stats.peak_bytes, gauge(pids).footprint_bytes or 0)
        with suppress(psutil.Error):  # the server comes first; an engine may start a compiler
            num_engines = sum(process.ppid() == pids[0] for process in processes)
            stats.most_engines = max(stats.most_engines, num_engines)
        stats.readings += 1


def send_request(http: httpx.Client, entry: ModelEntry, rng: random.Random, stats: Stats) -> None:
    """Send one request of the kind that the model serves. No two share a prefix."""
    texts = [" ".join(rng.choices(WORDS, k=rng.randrange(2, 24))) for _ in range(4)]
    prompt = [rng.randrange(256) for _ in range(rng.randrange(8, 200))]
    requests: dict[str, tuple[str, dict[str, Any]]] = {
        "generate": ("/v1/completions", {"prompt": prompt, "max_tokens": 8, "ignore_eos": True}),
        "embed": ("/v1/embeddings", {"input": texts}),
        "rerank": ("/v1/rerank", {"query": texts[0], "documents": texts[1:]}),
    }
    path, body = requests[entry.plan.fit.model_spec.task]
    began = time.monotonic()
    stats.outcomes[entry.name, http.post(path, json=body | {"model": entry.name}).status_code] += 1
    stats.seconds.append(time.monotonic() - began)


def run_client(
    http: httpx.Client,
    entry: ModelEntry,
    borrower: ModelEntry | None,
    seed: int,
    stats: Stats,
    stop: threading.Event,
) -> None:
    """Send requests, pausing before half of them.

    A model with an idle timeout gets to unload after each. Now and then `borrower` is then sent
    requests until it holds half of that model's share, which the next load must get back.
    """
    rng = random.Random(seed)
    while not stop.wait(PAUSE_SECONDS if rng.random() < 0.5 else 0):
        send_request(http, entry, rng, stats)
        if not entry.plan.settings.model.idle_timeout:
            continue
        while status_of(http)[entry.name]["state"] not in ("unloaded", "failed"):
            time.sleep(IDLE_SECONDS)
        if borrower and stats.outcomes[entry.name, 200] % FILL_EVERY == 1:
            for _ in range(MAX_ENTRIES):
                if borrowed_bytes(http, borrower, stats) > entry.plan.budget.bytes // 2:
                    break
                send_request(http, borrower, rng, stats)


def borrowed_bytes(http: httpx.Client, entry: ModelEntry, stats: Stats) -> int:
    """Return what a model's prompt cache holds beyond its guaranteed limit, and record the peak."""
    used = {line["name"]: line["used_bytes"] for line in status_of(http)[entry.name]["ledger"]}
    size_bytes = (used[PROMPT_CACHE] or 0) - (entry.plan.settings.prompt_cache.limit or 0)
    stats.peak_borrowed_bytes = max(stats.peak_borrowed_bytes, size_bytes)
    return size_bytes


def status_of(http: httpx.Client) -> dict[str, Any]:
    return {model["name"]: model for model in http.get("/v1/status").json()["models"]}


def count_swaps(http: httpx.Client, plan: Plan) -> int:
    """Count the loads of unpinned models. Of two that take turns, the first load is no swap."""
    assert plan.lineup
    pattern = rf'^launch_model_loads_total\S+"(?:{"|".join(NAMES)})"\S+ (\S+)'
    loads = re.findall(pattern, http.get("/metrics").text, re.M)
    return int(sum(map(float, loads))) - (len(loads) - 1)


def soak(plan: Plan, http: httpx.Client, swaps: int, stats: Stats) -> dict[str, Any]:
    """Run clients until the models have been swapped `swaps` times, or a request fails."""
    assert plan.lineup
    entries = plan.lineup.members
    if not any(entry.pinned for entry in entries):
        entries *= CLIENTS_PER_SWAPPED_MODEL
    borrower = next((entry for entry in entries if entry.pinned and entry.max_loan_bytes), None)
    stop = threading.Event()
    began = time.monotonic()
    with ThreadPoolExecutor(len(entries)) as pool:
        clients = [
            pool.submit(run_client, http, entry, borrower, seed, stats, stop)
            for seed, entry in enumerate(entries)
        ]
        try:
            while count_swaps(http, plan) < swaps and not stats.failed:
                if any(client.done() for client in clients):
                    break
                time.sleep(0.25)
        finally:
            stop.set()
        for client in clients:
            client.result()
    return {
        "seconds": round(time.monotonic() - began),
        "requests_by_model": {name: count for (name, _), count in sorted(stats.outcomes.items())},
        "median_request_seconds": round(median(stats.seconds), 1),
        "longest_request_seconds": round(max(stats.seconds), 1),
        "peak_borrowed_mib": round(stats.peak_borrowed_bytes / MIB, 1),
    }


def time_phases(plan: Plan, http: httpx.Client, swaps: int, stats: Stats) -> dict[str, Any]:
    """Ask the models in turn. Return the median seconds of each phase, for first and later loads.

    "total" is what the client waits for 8 tokens. "rest" is the part that no engine timed: the old
    engine's exit, and the request itself.
    """
    assert plan.lineup
    entries = [entry for entry in plan.lineup.members if not entry.pinned]
    rng = random.Random(0)
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(len(entries) + swaps):
        entry = entries[number % len(entries)]
        time.sleep(2 * LINGER_SECONDS)
        send_request(http, entry, rng, stats)
        phases = status_of(http)[entry.name]["load_seconds"]
        phases |= {"rest": stats.seconds[-1] - sum(phases.values()), "total": stats.seconds[-1]}
        for phase, seconds in phases.items():
            samples["first_load" if number < len(entries) else "reload"][phase].append(seconds)
    return {
        kind: {phase: round(median(values), 2) for phase, values in phases.items()}
        for kind, phases in samples.items()
    }


def measure(plan: Plan, swaps: int, by_phase: bool) -> dict[str, Any]:
    stats = Stats()
    stop_watching = threading.Event()
    threading.Thread(target=watch, args=(plan, stats, stop_watching), daemon=True).start()
    with (
        own_server(plan) as target,
        httpx.Client(base_url=target.client.url, timeout=600, trust_env=False) as http,
    ):
        details = (time_phases if by_phase else soak)(plan, http, swaps, stats)
        stop_watching.set()
        return {
            "swaps": count_swaps(http, plan),
            "requests": stats.outcomes.total(),
            "failed": stats.failed,
            **details,
            "budget_mib": round(plan.budget.bytes / MIB, 1),
            "peak_footprint_mib": round(stats.peak_bytes / MIB, 1),
            "most_engines": stats.most_engines,
            "readings": stats.readings,
        }


def main() -> None:
    """Print the result as JSON, and exit 1 if a request failed or the budget was exceeded."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--swaps", type=int, default=200)
    parser.add_argument("--model", action="append")
    parser.add_argument("--pinned", action="append", default=[])
    parser.add_argument("--phases", action="store_true")
    arguments = parser.parse_args()
    with TemporaryDirectory() as root:
        writer = "launcher.engine.entrypoints.model_writer"
        models = arguments.model or [str(ask(writer, (Path(root), "float32"), os.environ)[1])]
        swapped = models[:1] if arguments.pinned else [models[0], models[-1]]
        result = measure(tight_plan(swapped, arguments.pinned), arguments.swaps, arguments.phases)
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["failed"] or not 0 < result["peak_footprint_mib"] <= result["budget_mib"]))


if __name__ == "__main__":
    main()
