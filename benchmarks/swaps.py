"""Swap models in and out under load, and watch the footprint from outside. Or time a swap's phases.

    python benchmarks/swaps.py [--swaps 200] [--model FOLDER [--model FOLDER]]
    python benchmarks/swaps.py --swaps 100 --pinned EMBEDDER --pinned RERANKER [--pinned CHAT]
    python benchmarks/swaps.py --swaps 6 --phases --model FOLDER

Two models take turns in a budget that is too small for both. `--model` names both, or each, and is
by default a small random one. It exits 1 if the footprint passed the budget, or a request failed.

With `--pinned`, those models stay loaded and busy, and `--model` comes and goes beside them. If
none of them generates text, the small random model is pinned too. Before each load, the pinned chat
model fills its prompt cache with all that it may borrow. The loaded model then fills its own share,
which fits only if the loan came back. The run also fails if a loan that was kept would have fitted,
since it then shows nothing. `--copies` loads several copies at once, to save time where loads are
slow.

`--phases` sends one request at a time, and prints how long each part of a swap takes.
"""

import argparse
import json
import math
import os
import random
import re
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import psutil

from launcher.engine.scheduling.prompt_cache import MAX_ENTRIES
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.ipc.child import ask
from launcher.memory.model_spec import PAGE_TOKENS
from launcher.planner import Planner
from launcher.planning.plan import ModelEntry, MultiModelPlan, Plan
from launcher.settings.layers import flag_layer
from launcher.settings.sizes import GIB, MIB
from launcher.tuning.servers import own_server
from server.models.policy import LINGER_SECONDS

NAMES = ("first", "second")
CLIENTS_PER_SWAPPED_MODEL = 4
CONTEXT = 512
BORROWER_CONTEXT = 1024
POLL_SECONDS = 0.05
PAUSE_SECONDS = 1.5  # between a client's bursts
IDLE_SECONDS = 0.3  # after which a model beside pinned ones unloads
PROMPTS_PER_REQUEST = 32
WORDS = ("river", "stone", "market", "winter", "engine", "paper", "garden", "signal")
SERVER_SETTINGS = {"server.queue_memory": "16MiB", "server.grammar_memory": "16MiB"}


class Watcher:
    """Reads the footprint of this process's descendants. Create it before the server starts."""

    def __init__(self, plan: Plan) -> None:
        self._peak_charged_bytes = 0
        self._peak_lost_bytes = 0
        self.most_engines = 0
        self.num_readings = 0
        self._gauge = make_gauge(plan.hardware, this_host({}))
        self._idle_available_bytes = self._gauge([]).available_bytes or 0

    @property
    def peak_bytes(self) -> int:
        """Between two engines the driver charges nothing, which does not mean that it hides it."""
        return self._peak_charged_bytes or self._peak_lost_bytes

    def read(self) -> int:
        """Return the footprint. Where a GPU's driver hides it, return what the GPU has lost."""
        processes = psutil.Process().children(recursive=True)
        reading = self._gauge([process.pid for process in processes])
        footprint_bytes = reading.footprint_bytes
        if footprint_bytes is None:
            footprint_bytes = self._idle_available_bytes - (reading.available_bytes or 0)
            self._peak_lost_bytes = max(self._peak_lost_bytes, footprint_bytes)
        else:
            self._peak_charged_bytes = max(self._peak_charged_bytes, footprint_bytes)
        with suppress(psutil.Error):  # the server comes first; an engine may start a compiler
            num_engines = sum(process.ppid() == processes[0].pid for process in processes)
            self.most_engines = max(self.most_engines, num_engines)
        self.num_readings += 1
        return footprint_bytes

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(POLL_SECONDS):
            self.read()


@dataclass
class Traffic:
    """Sends requests to the server, and counts them."""

    http: httpx.Client
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    outcomes: Counter[tuple[str, int]] = field(default_factory=Counter)  # by model and status
    seconds: list[float] = field(default_factory=list)

    @property
    def failed(self) -> int:
        return sum(count for (_, status), count in list(self.outcomes.items()) if status != 200)

    def send_request(self, entry: ModelEntry) -> None:
        """Send one request of the kind that the model serves. No two share a prefix."""
        rng = self.rng
        texts = [" ".join(rng.choices(WORDS, k=rng.randrange(2, 24))) for _ in range(4)]
        prompt = self._random_prompt(rng.randrange(8, 200))
        requests: dict[str, tuple[str, dict[str, Any]]] = {
            "generate": ("completions", {"prompt": prompt, "max_tokens": 8, "ignore_eos": True}),
            "embed": ("embeddings", {"input": texts}),
            "rerank": ("rerank", {"query": texts[0], "documents": texts[1:]}),
        }
        self._post(entry, *requests[entry.plan.fit.model_spec.task])

    def fill_prompt_cache(self, entry: ModelEntry, loan_bytes: int = 0) -> None:
        """Send enough prompts to fill a model's prompt cache, with as few tokens as will do.

        An entry takes whole pages, so each prompt ends just inside its last page.
        """
        estimate = entry.plan.fit
        size_bytes = (entry.plan.settings.prompt_cache.limit or 0) + loan_bytes
        for length in range(8, estimate.context_limit, PAGE_TOKENS):
            num_prompts = math.ceil(size_bytes / estimate.model_spec.cache_bytes(length, 1))
            if num_prompts <= MAX_ENTRIES:
                break
        prompts = [self._random_prompt(length) for _ in range(min(num_prompts, MAX_ENTRIES))]
        for start in range(0, len(prompts), PROMPTS_PER_REQUEST):
            body = {"prompt": prompts[start : start + PROMPTS_PER_REQUEST], "max_tokens": 1}
            self._post(entry, "completions", body)

    @contextmanager
    def clients(self, entries: Sequence[ModelEntry], pause_seconds: float) -> Iterator[None]:
        """Run a client for each entry during the block. It pauses before half of its requests."""
        stop = threading.Event()

        def run_client(entry: ModelEntry) -> None:
            while not stop.wait(self.rng.choice((0, pause_seconds))):
                self.send_request(entry)

        with ThreadPoolExecutor(len(entries)) as pool:
            results = pool.map(run_client, entries)
            try:
                yield
            finally:
                stop.set()
            list(results)  # raises a client's error

    def status(self) -> dict[str, Any]:
        return {model["name"]: model for model in self.http.get("/v1/status").json()["models"]}

    def count_loads(self, entries: Sequence[ModelEntry]) -> int:
        names = "|".join(entry.name for entry in entries)
        pattern = rf'^launch_model_loads_total\S+"(?:{names})"\S+ (\S+)'
        return int(sum(map(float, re.findall(pattern, self.http.get("/metrics").text, re.M))))

    def _random_prompt(self, length: int) -> list[int]:
        return self.rng.choices(range(256), k=length)

    def _post(self, entry: ModelEntry, route: str, body: dict[str, Any]) -> None:
        began = time.monotonic()
        response = self.http.post(f"/v1/{route}", json=body | {"model": entry.name})
        self.seconds.append(time.monotonic() - began)
        self.outcomes[entry.name, response.status_code] += 1
        if response.is_error:
            print(f"{entry.name}: {response.status_code} {response.text}", file=sys.stderr)


@cache
def write_random_model(root: str) -> str:
    """Write a small model with a large KV cache, and return its folder."""
    writer = "launcher.engine.entrypoints.model_writer"
    return str(ask(writer, (Path(root), "float32"), os.environ)[1])


@cache
def shared_planner() -> Planner:
    """Return one planner for all plans, so that each model is sized only once."""
    return Planner.gather(SERVER_SETTINGS, discover_config=False)


def plan_models(settings: dict[str, Any]) -> tuple[Plan, MultiModelPlan]:
    plan = shared_planner().with_layer(flag_layer(settings)).plan()
    assert plan.multi_model
    return plan, plan.multi_model


def plan_turns(models: Sequence[str]) -> Plan:
    """Return a plan for two models, with a third more memory than the larger one needs."""
    settings: dict[str, Any] = {}
    for name, model in zip(NAMES, models, strict=True):
        settings |= {f"models.{name}.name": model, f"models.{name}.kv.max_context": CONTEXT}
    ample, multi_model = plan_models(settings)
    needed_bytes = max(
        entry.plan.budget.bytes - entry.plan.fit.spare_bytes(CONTEXT)
        for entry in multi_model.members
    )
    budget_bytes = ample.budget.bytes - multi_model.shareable_bytes + needed_bytes * 4 // 3
    plan, multi_model = plan_models(settings | {"memory.budget_gib": budget_bytes / GIB})
    if NAMES in multi_model.together:
        sys.exit("The two models fit together. Choose two of about the same size.")
    return plan


def plan_loans(swapped: Sequence[str], pinned: Sequence[str], root: str) -> Plan:
    """Return a plan whose budget is just the shares, and in which the swapped ones are large.

    Every process stays some way below its estimate, and a kept loan could hide in that gap. So
    the pinned models get small batches, and the swapped ones a prompt cache that outweighs the gap.
    Unless one of `pinned` generates, a random model in `root` is pinned too.
    """
    settings: dict[str, Any] = {"batch.prefill_step": CONTEXT, "model.idle_timeout": IDLE_SECONDS}
    for number, model in enumerate(pinned, 1):
        settings |= {f"models.pinned{number}.name": model, f"models.pinned{number}.pinned": True}
    chats = [
        entry.name
        for entry in plan_models(settings)[1].members
        if not entry.plan.fit.model_spec.pooling
    ]
    if not chats:
        chats = ["chat"]
        settings |= {"models.chat.name": write_random_model(root), "models.chat.pinned": True}
    for name in chats:
        settings[f"models.{name}.kv.max_context"] = BORROWER_CONTEXT
        settings[f"models.{name}.batch.parallel"] = 1

    def needed_bytes() -> int:
        ample, multi_model = plan_models(settings)
        shares_bytes = sum(entry.plan.budget.bytes for entry in multi_model.members)
        return ample.budget.bytes - multi_model.shareable_bytes + shares_bytes

    cache_bytes = needed_bytes() // 2 // len(swapped)
    for number, model in enumerate(swapped, 1):
        table = {
            "name": model,
            "kv.max_context": CONTEXT,
            "batch.parallel": 1,
            "prompt_cache.limit": f"{cache_bytes // MIB}MiB",
        }
        settings |= {f"models.swapped{number}.{key}": value for key, value in table.items()}
    return plan_models(settings | {"memory.budget_gib": needed_bytes() / GIB})[0]


def take_turns(traffic: Traffic, entries: Sequence[ModelEntry], num_swaps: int) -> dict[str, Any]:
    """Keep two models busy until they have swapped `num_swaps` times, or a request fails."""
    with traffic.clients([*entries] * CLIENTS_PER_SWAPPED_MODEL, PAUSE_SECONDS):
        while traffic.count_loads(entries) <= num_swaps and not traffic.failed:
            time.sleep(0.25)
    return {"swaps": traffic.count_loads(entries) - 1}  # the first load is no swap


def lend_and_recall(
    traffic: Traffic, entries: Sequence[ModelEntry], num_swaps: int, watcher: Watcher
) -> dict[str, Any]:
    """Fill a loan, load and fill the models that need it back, let them unload, and repeat.

    Return the median footprint after each of those phases, and what it would have been if the loan
    had been kept.
    """
    pinned = [entry for entry in entries if entry.pinned]
    swapped = [entry for entry in entries if not entry.pinned]
    borrowers = [entry for entry in pinned if entry.max_loan_bytes]
    footprints = defaultdict(list)
    with traffic.clients(pinned, PAUSE_SECONDS), ThreadPoolExecutor(len(swapped)) as pool:
        while traffic.count_loads(swapped) < num_swaps and not traffic.failed:
            for entry in borrowers:
                traffic.fill_prompt_cache(entry, traffic.status()[entry.name]["loan_bytes"])
            footprints["lent"].append(watcher.read())
            with traffic.clients(swapped, IDLE_SECONDS / 3):  # so that none unloads early
                list(pool.map(traffic.fill_prompt_cache, swapped))
                footprints["loaded"].append(watcher.read())
            for entry in swapped:
                while traffic.status()[entry.name]["state"] not in ("unloaded", "failed"):
                    time.sleep(POLL_SECONDS)
            footprints["unloaded"].append(watcher.read())
    mib = {phase: round(median(sizes) / MIB) for phase, sizes in footprints.items()}
    return {
        "swaps": traffic.count_loads(swapped),
        "loans_recalled": len(footprints["lent"]),
        "median_footprint_mib": mib,
        "footprint_if_loan_were_kept_mib": mib["loaded"] + mib["lent"] - mib["unloaded"],
    }


def time_phases(traffic: Traffic, entries: Sequence[ModelEntry], num_swaps: int) -> dict[str, Any]:
    """Ask the models in turn. Return the median seconds of each phase, for first and later loads.

    "total" is what the client waits for 8 tokens. "rest" is the part that no engine timed: the old
    engine's exit, and the request itself.
    """
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(len(entries) + num_swaps):
        entry = entries[number % len(entries)]
        time.sleep(2 * LINGER_SECONDS)
        traffic.send_request(entry)
        phases = traffic.status()[entry.name]["load_seconds"]
        total_seconds = traffic.seconds[-1]
        phases |= {"rest": total_seconds - sum(phases.values()), "total": total_seconds}
        for phase, seconds in phases.items():
            samples["first_load" if number < len(entries) else "reload"][phase].append(seconds)
    medians = {
        kind: {phase: round(median(values), 2) for phase, values in phases.items()}
        for kind, phases in samples.items()
    }
    return {"swaps": traffic.count_loads(entries) - 1, **medians}


def measure(plan: Plan, num_swaps: int, by_phase: bool) -> dict[str, Any]:
    assert plan.multi_model
    entries = plan.multi_model.members
    watcher = Watcher(plan)
    stop_watching = threading.Event()
    threading.Thread(target=watcher.run, args=(stop_watching,), daemon=True).start()
    with (
        own_server(plan) as target,
        httpx.Client(base_url=target.client.url, timeout=600, trust_env=False) as http,
    ):
        traffic = Traffic(http)
        began = time.monotonic()
        if by_phase:
            details = time_phases(traffic, entries, num_swaps)
        elif any(entry.pinned for entry in entries):
            details = lend_and_recall(traffic, entries, num_swaps, watcher)
        else:
            details = take_turns(traffic, entries, num_swaps)
        stop_watching.set()
        return {
            **details,
            "seconds": round(time.monotonic() - began),
            "requests": traffic.outcomes.total(),
            "requests_by_model": Counter(name for name, _ in traffic.outcomes.elements()),
            "failed": traffic.failed,
            "median_request_seconds": round(median(traffic.seconds), 1),
            "longest_request_seconds": round(max(traffic.seconds), 1),
            "budget_mib": round(plan.budget.bytes / MIB, 1),
            "peak_footprint_mib": round(watcher.peak_bytes / MIB, 1),
            "most_engines": watcher.most_engines,
            "readings": watcher.num_readings,
        }


def main() -> None:
    """Print the result as JSON, and exit 1 unless it shows that the budget held."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--swaps", type=int, default=200)
    parser.add_argument("--model", action="append")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--pinned", action="append")
    mode.add_argument("--phases", action="store_true")
    parser.add_argument("--copies", type=int, default=1)
    arguments = parser.parse_args()
    with TemporaryDirectory() as root:
        models = arguments.model or [write_random_model(root)]
        if arguments.pinned:
            plan = plan_loans(models[:1] * arguments.copies, arguments.pinned, root)
        else:
            plan = plan_turns([models[0], models[-1]])
        result = measure(plan, arguments.swaps, arguments.phases)
    print(json.dumps(result, indent=2))
    if result["failed"]:
        sys.exit("Some requests failed.")
    if not 0 < result["peak_footprint_mib"] <= result["budget_mib"]:
        sys.exit("The footprint passed the budget, or could not be read.")
    if result.get("footprint_if_loan_were_kept_mib", math.inf) <= result["budget_mib"]:
        sys.exit("The loans were too small to matter. Choose a chat model with a larger KV cache.")


if __name__ == "__main__":
    main()
