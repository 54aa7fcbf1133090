"""Compare the CPU backend with llama-server at equal threads, in alternating rounds.

    python benchmarks/cpu.py --llama-server PATH MODEL=MODEL.gguf [MODEL=MODEL.gguf ...]

Give each model in MLX's format and as a GGUF of the same size. A model without a GGUF is compared
with our own portable path. Build llama.cpp for this CPU: a generic build is several times slower.
"""

import argparse
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from launcher import make_plan
from launcher.planning.plan import Plan
from launcher.tuning.bench import Bench
from launcher.tuning.client import Client
from launcher.tuning.results import Result
from launcher.tuning.servers import Target, free_ports, own_server
from launcher.tuning.workloads import Workload

CLIENTS = 4
STREAM_BYTES = 2**30  # far more than any cache holds


def read_bandwidth(num_threads: int) -> float:
    """Return the bytes per second at which this many threads read memory, at best."""
    parts = np.array_split(np.ones(STREAM_BYTES // 4, np.uint32), num_threads)
    seconds = []
    with ThreadPoolExecutor(num_threads) as pool:
        for _ in range(5):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - began)
    return STREAM_BYTES / min(seconds)


def plan_for(model: str, threads: int | None, kernels: bool = True) -> Plan:
    """Plan without speculation, which a model that repeats itself would make look too good."""
    settings = {"model.name": model, "model.lookup_tokens": 0, "fast.cpu_kernels": kernels}
    if threads:
        settings["fast.cpu_threads"] = threads
    return make_plan(settings, discover_config=False)


@contextmanager
def llama_server(program: str, gguf: str, threads: int, context: int) -> Iterator[Target]:
    (port,) = free_ports(1)
    options = {"-m": gguf, "--port": port, "-t": threads, "-np": CLIENTS, "-c": CLIENTS * context}
    command = [program, *(str(word) for pair in options.items() for word in pair)]
    client = Client(f"http://127.0.0.1:{port}", model="any")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--cache-ram", "0"], **quiet) as process:
        try:
            while client.get("/health")[0] != 200:
                if process.poll() is not None:
                    raise SystemExit(f"This ended before it served: {' '.join(command)}")
                time.sleep(0.1)
            yield Target("llama.cpp", client)
        finally:
            process.terminate()


def compare(pair: str, threads: int | None, args: argparse.Namespace) -> None:
    """Measure one model on both servers, and print the medians."""
    model, _, gguf = pair.partition("=")
    plan = plan_for(model, threads)
    threads = plan.settings.fast.cpu_threads
    if not (plan.settings.fast.cpu_kernels and threads):
        raise SystemExit("The CPU kernels are off here. `launch explain` says why.")
    workloads = [
        Workload("uniform", clients, args.prompt_tokens, args.max_tokens)
        for clients in args.clients
    ]
    rival_server = (
        llama_server(args.llama_server, gguf, threads, 2 * workloads[0].context)
        if gguf
        else own_server(plan_for(model, None, kernels=False))
    )
    bandwidth = read_bandwidth(threads)
    result = Result("bench", plan)
    with own_server(plan) as ours, rival_server as rival:
        targets = [ours, rival if gguf else replace(rival, label="portable")]
        Bench(result, workloads, args.rounds, lambda _: None).run(targets)
    print(f"{model}, {threads} threads, which read {bandwidth / 1e9:.1f} GB/s")
    for run in result.runs:
        summary = run.summary
        decode_rate = 1 / summary["inter_token_p50_seconds"]
        line = (
            f"  {run.label:10} {run.workload.clients} clients: "
            f"{summary['tokens_per_second']:5.1f} tok/s in all, {decode_rate:5.1f} between tokens, "
            f"first token in {summary['first_token_p50_seconds']:.2f} s"
        )
        if run.label == ours.label and run.workload.clients == 1:
            share = decode_rate * plan.fit.model_spec.active_bytes / bandwidth
            line += f", {share:.0%} of the bandwidth"
        print(line, run.note, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", metavar="MODEL[=GGUF]")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--threads", type=int, nargs="+", default=[None])
    parser.add_argument("--clients", type=int, nargs="+", default=[1, CLIENTS])
    parser.add_argument("--prompt-tokens", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for pair in args.models:
        for threads in args.threads:
            compare(pair, threads, args)


if __name__ == "__main__":
    main()
