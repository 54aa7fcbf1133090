"""Compare restoring a prompt from disk with prefilling it, and time decoding beside the writes.

    python benchmarks/disk_cache.py --model MODEL [--tokens 8000] [--dir FOLDER] [--no-prefill]

The engine runs in this process. Its files go in a temporary folder, inside `--dir` if given.
`--no-prefill` saves blocks of zeros, to time only the restore where a prefill would take too long.
"""

import argparse
import os
import time
from array import array
from itertools import count, pairwise
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from unittest.mock import patch

from launcher import make_plan
from launcher.checkpoint import fetch_models
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Request
from launcher.engine.scheduling.blocks import blocks_of
from launcher.engine.scheduling.kv_offload.rates import TransferRates
from launcher.engine.scheduling.prompt_cache import CacheEntry
from launcher.hardware.gauge import Reading
from launcher.settings.sizes import format_size

if TYPE_CHECKING:
    from launcher.engine.core.engine import Engine

MAX_TOKENS = 24
_request_ids = count()


def run_request(engine: "Engine", prompt: list[int], label: str) -> tuple[float, list[int]]:
    """Run one request, and return the seconds to its first token and its completion.

    Disk writes may still be queued afterwards.
    """
    engine.add(Request(next(_request_ids), prompt, MAX_TOKENS))
    outputs = []
    times = [time.perf_counter()]
    start_times: list[float] = []
    engine.on_start = lambda request_ids: start_times.append(time.perf_counter())
    while not (outputs and outputs[-1].is_last):
        for output in engine.step():
            outputs.append(output)
            times.append(time.perf_counter())
    if failure := outputs[-1].failure:
        raise SystemExit(failure.message)
    first, *gaps = (later - earlier for earlier, later in pairwise(times))
    print(
        f"{label}: admitted after {start_times[0] - times[0]:.3f} s, first token in {first:.3f} s, "
        f"{outputs[0].cached_tokens} tokens reused; "
        f"gaps of {1000 * median(gaps):.1f} ms, at most {1000 * max(gaps):.1f}"
    )
    return first, [output.token.id for output in outputs if output.token]


def evict_from_memory(engine: "Engine") -> None:
    """Finish the disk writes, and drop the prompt cache from memory."""
    engine.flush()
    engine.scheduler.drop_prompt_cache()
    engine.step()


def evict_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def insert_zeros(engine: "Engine", tokens: list[int]) -> None:
    """Give the prompt cache an entry for `tokens`, whose blocks the model has never written."""
    blocks = engine.scheduler.blocks
    block_table = blocks.make_prefix(blocks.empty, len(tokens))
    engine.executor.runner.apply(blocks.take_changes())
    engine.scheduler.prompt_cache.insert(CacheEntry(array("i", tokens), block_table, False))
    blocks.release(blocks_of(block_table))


def measure(model: str, tokens: int, folder: Path, prefills: bool) -> None:
    """Prefill a long prompt, then restore it from the page cache and from the disk."""
    settings = {"prompt_cache.disk": "64GiB", "prompt_cache.dir": str(folder), "batch.parallel": 1}
    plan = make_plan({"model.name": model, "model.lookup_tokens": 0, **settings})
    plan.check_runs()
    config = EngineConfig.from_plan(plan)
    prepare_process(config)
    from launcher.engine.core.startup import start_engine

    engine, _ = start_engine(config, fetch_models(plan.settings), lambda: Reading(None, None))
    prompt = Random(0).choices(range(plan.fit.model_spec.vocab_size), k=tokens + 1)
    print(f"{model} in {plan.fit.model_spec.dtype} on {plan.hardware.name}")
    for label in ("warm-up", "warm-up, restored"):
        run_request(engine, prompt[:-100:-1], label)
        evict_from_memory(engine)
    run_request(engine, prompt[1:9], "a short request alone")
    if prefills:
        prefill_seconds, expected = run_request(engine, prompt, "read")
        run_request(engine, prompt[2:10], "a short request beside the writes")
    else:
        insert_zeros(engine, prompt[:-1])
    evict_from_memory(engine)

    files = list(folder.glob("*/*/*"))
    print(f"{len(files)} files, {format_size(sum(path.stat().st_size for path in files))}")
    sources = ["the page cache"]
    if hasattr(os, "posix_fadvise"):
        sources.append("the disk")
    for label in sources:
        if label == "the disk":
            evict_from_page_cache(files)
        with patch.object(TransferRates, "choose_prefill", return_value=False):
            restore_seconds, completion = run_request(engine, prompt, f"restored from {label}")
        if prefills:
            speedup = prefill_seconds / restore_seconds
            print(f"  {speedup:.1f} times as fast; the same answer: {completion == expected}")
        evict_from_memory(engine)
    if prefills:
        run_request(engine, prompt, "as the engine chooses")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--dir")
    parser.add_argument("--prefill", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    with TemporaryDirectory(dir=arguments.dir) as scratch:
        measure(arguments.model, arguments.tokens, Path(scratch), arguments.prefill)
