"""Measure what a draft head gains: two servers of one model, with and without it, in turns.

    python benchmarks/draft_heads.py --model MODEL [--draft-model HEAD] [--set KEY=VALUE ...]

Without --draft-model, the head is the one inside the checkpoint. Both servers run at once, with
n-gram lookup off, so give each its budget with `--set memory.budget_gib=N`. Speeds are the median
over all streams of the tokens a second between a stream's first token and its last.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from launcher.errors import LaunchError
from launcher.planner import Planner
from launcher.settings.layers import parse_layer
from launcher.tuning.client import Client
from launcher.tuning.servers import own_server
from launcher.tuning.workloads import BenchRequest

SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    # What Qwen's model cards advise.
    "sampled": {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "presence_penalty": 1.5},
}
COUNTERS = ("drafts", "accepted_drafts", "draft_tokens", "accepted_tokens")
COLUMNS = "clients", "sampling", "without", "with", "gain", "first accepted", "depth", "tokens/step"


def read_counters(client: Client) -> dict[str, float]:
    """Return the server's counters of speculation."""
    families = text_string_to_metric_families(client.get("/metrics")[1])
    totals = {family.name: sum(sample.value for sample in family.samples) for family in families}
    return {name: totals[f"launch_{name}"] for name in COUNTERS}


def run_round(
    client: Client, requests: list[BenchRequest], sampling: dict[str, Any], seed: int
) -> list[float]:
    """Send the requests at once, and return each stream's speed."""
    bodies = [
        client.body(request, f"{seed} {index}") | sampling | {"seed": seed + index}
        for index, request in enumerate(requests)
    ]
    with ThreadPoolExecutor(len(bodies)) as pool:
        samples = list(pool.map(client.complete, bodies))
    if failed := [sample for sample in samples if sample.outcome != "ok"]:
        raise LaunchError(f"A request failed: {failed[0].detail}")
    return [(sample.tokens - 1) / (sample.arrivals[-1] - sample.arrivals[0]) for sample in samples]


def measure(
    clients: list[Client], requests: list[BenchRequest], sampling: dict[str, Any], num_rounds: int
) -> list[str]:
    """Return the figures of one row. The first client's server has no head."""
    for client in clients:
        run_round(client, requests, sampling, seed=0)  # to warm up
    before = read_counters(clients[1])
    speeds: list[list[float]] = [[], []]
    for round_number in range(1, num_rounds + 1):
        for client, client_speeds in zip(clients, speeds, strict=True):
            client_speeds += run_round(client, requests, sampling, seed=1000 * round_number)
    counts = {name: value - before[name] for name, value in read_counters(clients[1]).items()}
    without, with_head = map(median, speeds)
    figures = [f"{without:.1f}", f"{with_head:.1f}", f"{with_head / without:.2f}x"]
    if not (num_drafts := counts["drafts"]):
        return [*figures, "no drafts", "", ""]
    return [
        *figures,
        f"{counts['accepted_drafts'] / num_drafts:.0%} of {num_drafts:.0f}",
        f"{counts['draft_tokens'] / num_drafts:.1f}",
        f"{1 + counts['accepted_tokens'] / num_drafts:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--sampling", nargs="+", choices=SAMPLING, default=list(SAMPLING))
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    common = {"model.name": args.model, "model.lookup_tokens": 0}
    entries = [(*pair.split("=", 1), "--set") for pair in args.set]
    planner = Planner.gather(common, discover_config=False).with_layer(parse_layer("cli", entries))
    variants = [("model.mtp", "false"), ("model.draft", args.draft_model or "none")]
    plans = [
        planner.with_layer(parse_layer("cli", [(key, value, "--draft-model")])).plan()
        for key, value in variants
    ]
    if not plans[1].fit.model_spec.draft_head:
        raise LaunchError(" ".join(["No draft head is in use.", *plans[1].warnings]))
    with ExitStack() as servers:
        clients = [servers.enter_context(own_server(plan)).client for plan in plans]
        print("|", " | ".join(COLUMNS), "|\n|" + "---|" * len(COLUMNS))
        for num_clients in args.clients:
            requests = [BenchRequest(args.prompt_tokens, args.max_tokens)] * num_clients
            for name in args.sampling:
                figures = measure(clients, requests, SAMPLING[name], args.rounds)
                print("|", " | ".join([str(num_clients), name, *figures]), "|", flush=True)


if __name__ == "__main__":
    try:
        main()
    except LaunchError as error:
        raise SystemExit(str(error)) from None
