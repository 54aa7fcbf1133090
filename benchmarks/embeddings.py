"""Embed texts of mixed lengths on our server, beside sentence-transformers or another server.

    python benchmarks/embeddings.py --model MODEL [--reference PYTHON] [--against URL]
                                    [--texts 2048] [--texts-per-request N] [--set KEY=VALUE]

PYTHON is an interpreter that has sentence-transformers, which runs in that process with no HTTP, in
our model's dtype, on a GPU if it finds one. Rounds alternate, and each rival's vectors are compared
with ours. It exits 1 if they differ.
"""

import argparse
import base64
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import httpx
import numpy as np

from launcher import Plan, make_plan
from launcher.checkpoint import fetch_models
from launcher.settings.sizes import format_size
from launcher.tuning.servers import OURS, own_server

CLIENTS = 8  # requests in flight, when the texts go in several
MEDIAN_WORDS = 60  # lengths are log-normal, from a query's to a passage's
MIN_COSINE = 0.995
WORDS = """also area back book call city come door each fact form game good hand head help home idea
keep kind land late life line long make mind move name need next open part play read road room side
take team time town turn walk week word work year""".split()  # noqa: SIM905

# Takes texts, and returns the seconds that they took and their vectors.
Embed = Callable[[list[str]], tuple[float, np.ndarray]]


def mixed_texts(num_texts: int, max_words: int, seed: int) -> list[str]:
    generator = random.Random(seed)
    lengths = [round(MEDIAN_WORDS * generator.lognormvariate(0, 0.9)) for _ in range(num_texts)]
    return [" ".join(generator.choices(WORDS, k=min(length + 1, max_words))) for length in lengths]


def over_http(client: httpx.Client, texts_per_request: int) -> Embed:
    def request(texts: list[str]) -> list[np.ndarray]:
        body = {"input": texts, "encoding_format": "base64"}
        answer = client.post("/v1/embeddings", json=body).raise_for_status().json()
        return [np.frombuffer(base64.b64decode(item["embedding"]), "f") for item in answer["data"]]

    def embed(texts: list[str]) -> tuple[float, np.ndarray]:
        starts = range(0, len(texts), texts_per_request)
        began = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            parts = pool.map(request, [texts[start:][:texts_per_request] for start in starts])
            vectors = np.stack([vector for part in parts for vector in part])
        return time.perf_counter() - began, vectors

    return embed


@contextmanager
def reference(python: str, plan: Plan) -> Iterator[Callable[[int], Embed]]:
    """Run embeddings_reference.py, and yield a function from a batch size to its `Embed`."""
    script = Path(__file__).with_name("embeddings_reference.py")
    command = [python, script, fetch_models(plan.settings)[0], plan.fit.model_spec.dtype]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout

        def with_batch_size(batch_size: int) -> Embed:
            def embed(texts: list[str]) -> tuple[float, np.ndarray]:
                child.stdin.write(json.dumps([texts, batch_size]).encode() + b"\n")
                child.stdin.flush()
                seconds, vectors = json.loads(child.stdout.readline())
                return seconds, np.frombuffer(base64.b64decode(vectors), "f").reshape(
                    len(texts), -1
                )

            return embed

        yield with_batch_size


def lowest_cosine(first: np.ndarray, second: np.ndarray) -> float:
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(((first * second).sum(axis=1) / norms).min())


def measure(engines: dict[str, Embed], num_texts: int, max_words: int, repeats: int) -> bool:
    """Print each engine's rate, and return whether all gave the same vectors."""
    rates: dict[str, list[float]] = {name: [] for name in engines}
    cosines = dict.fromkeys(engines, 1.0)
    for repeat in range(repeats + 1):  # the first round warms up
        texts = mixed_texts(num_texts, max_words, seed=repeat)
        results = {name: embed(texts) for name, embed in engines.items()}
        for name, (seconds, vectors) in results.items():
            cosines[name] = min(cosines[name], lowest_cosine(vectors, results[OURS][1]))
            if repeat:
                rates[name].append(num_texts / seconds)
    for name, values in rates.items():
        ratio = median(rates[OURS]) / median(values)
        print(
            f"{name:<36} {median(values):8,.1f} texts/s ({min(values):,.1f}-{max(values):,.1f}), "
            f"ours {ratio:.2f}x, lowest cosine to ours {cosines[name]:.6f}"
        )
    return min(cosines.values()) >= MIN_COSINE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--reference", metavar="PYTHON")
    parser.add_argument("--reference-batch-sizes", type=int, nargs="+", default=[32])
    parser.add_argument("--against", action="append", default=[], metavar="URL")
    parser.add_argument("--texts", type=int, default=2048)
    parser.add_argument("--texts-per-request", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    settings = dict(setting.split("=", 1) for setting in options.set)
    plan = make_plan({"model.name": options.model, **settings}, discover_config=False)
    with ExitStack() as stack:
        target = stack.enter_context(own_server(plan))
        urls = {OURS: target.client.url} | {url: url for url in options.against}
        engines = {}
        for name, url in urls.items():
            client = stack.enter_context(httpx.Client(base_url=url, timeout=None, trust_env=False))
            engines[name] = over_http(client, options.texts_per_request or options.texts)
        if options.reference:
            with_batch_size = stack.enter_context(reference(options.reference, plan))
            for size in options.reference_batch_sizes:
                engines[f"sentence-transformers, batch {size}"] = with_batch_size(size)
        model_spec = plan.fit.model_spec
        print(
            f"{model_spec.name} in {model_spec.dtype} on {plan.hardware.name}, {options.texts} "
            f"texts, steps of {plan.settings.batch.prefill_step} tokens"
        )
        max_words = min(plan.fit.context_limit, 512) - 8  # a word is one token in most vocabularies
        agree = measure(engines, options.texts, max_words, options.repeats)
        assert target.monitor
        print(f"Our peak footprint: {format_size(target.monitor.take().footprint_bytes or 0)}")
    sys.exit(0 if agree else "The vectors differ.")


if __name__ == "__main__":
    main()
