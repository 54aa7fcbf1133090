"""Restoring a prompt from disk against reading it, and what the disk does to decoding.

    python benchmarks/disk_cache.py --model MODEL [--tokens 8000] [--dir FOLDER]

The engine runs in this process. Its files go in a temporary folder, inside `--dir` if given.
"""

import argparse
import os
import time
from itertools import count, pairwise
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from launcher import make_plan
from launcher.checkpoint import fetch_models
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Request
from launcher.hardware.gauge import Reading
from launcher.settings.sizes import format_size

if TYPE_CHECKING:
    from launcher.engine.core.engine import Engine

ANSWER_TOKENS = 24
_serial = count()


def ask(engine: "Engine", prompt: list[int], label: str) -> tuple[float, list[int]]:
    """Returns the seconds to the first token, and the answer. Writes may be left in the queue."""
    engine.add(Request(next(_serial), prompt, ANSWER_TOKENS))
    outputs, times = [], [time.perf_counter()]
    while not (outputs and outputs[-1].is_last):
        for output in engine.step():
            outputs.append(output)
            times.append(time.perf_counter())
    if failure := outputs[-1].failure:
        raise SystemExit(failure.message)
    first, *gaps = (later - earlier for earlier, later in pairwise(times))
    print(
        f"{label}: first token in {first:.3f} s, {outputs[0].cached_tokens} tokens reused; "
        f"gaps of {1000 * median(gaps):.1f} ms, at most {1000 * max(gaps):.1f}"
    )
    return first, [output.token.id for output in outputs if output.token]


def leave_memory(engine: "Engine") -> None:
    engine.flush()
    engine.scheduler.drop_prompt_cache()
    engine.step()


def leave_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(model: str, tokens: int, folder: Path) -> None:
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
        ask(engine, prompt[:-100:-1], label)
        leave_memory(engine)
    ask(engine, prompt[1:9], "a short request alone")
    read, expected = ask(engine, prompt, "read")
    ask(engine, prompt[2:10], "a short request beside the writes")
    leave_memory(engine)

    files = list(folder.glob("*/*/*"))
    print(f"{len(files)} files, {format_size(sum(path.stat().st_size for path in files))}")
    for label in ("the page cache", "the disk")[: 1 + hasattr(os, "posix_fadvise")]:
        if label == "the disk":
            leave_page_cache(files)
        restored, answer = ask(engine, prompt, f"restored from {label}")
        print(f"  {read / restored:.1f} times as fast; the same answer: {answer == expected}")
        leave_memory(engine)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--dir")
    arguments = parser.parse_args()
    with TemporaryDirectory(dir=arguments.dir) as scratch:
        measure(arguments.model, arguments.tokens, Path(scratch))
