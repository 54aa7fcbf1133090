"""A child that holds a loaded engine, and runs one workload under each plan that it is sent."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Request
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.ipc.parent import Parent
from launcher.tuning.results import Sample
from launcher.tuning.workloads import BenchRequest

if TYPE_CHECKING:
    from launcher.engine.core.engine import Engine


@dataclass(frozen=True)
class Trial:
    config: EngineConfig
    folders: list[Path]
    asks: list[BenchRequest]
    give_up_seconds: float


def main(parent: Parent) -> None:
    trial: Trial = parent.receive()
    prepare_process(trial.config)
    from launcher.engine.core.startup import restart_engine, start_engine

    gauge, pids = make_gauge(trial.config.hardware, this_host({})), [os.getpid()]
    engine, _ = start_engine(trial.config, trial.folders, lambda: gauge(pids), use_disk=False)
    while True:
        # The warm-up also fills the prompt cache, as earlier requests to a server would have.
        _run(
            engine,
            [BenchRequest(a.shared_tokens + 8, 4, a.shared_tokens) for a in trial.asks[:2]],
            trial,
        )
        parent.send(None)
        parent.send(_run(engine, trial.asks, trial))
        trial = parent.receive()
        engine, _ = restart_engine(engine, trial.config, lambda: gauge(pids))


def _run(engine: "Engine", asks: list[BenchRequest], trial: Trial) -> tuple[list[Sample], float]:
    vocabulary = range(trial.config.estimate.model_spec.vocab_size)
    prompts = [
        Random(0).choices(vocabulary, k=ask.shared_tokens)
        + Random().choices(vocabulary, k=ask.prompt_tokens - ask.shared_tokens)
        for ask in asks
    ]
    began = time.perf_counter()
    samples = [Sample(began, outcome="cancelled") for _ in asks]
    for number, (ask, prompt) in enumerate(zip(asks, prompts, strict=True)):
        engine.add(Request(number, prompt, ask.max_tokens, boundaries=(ask.shared_tokens,)))
    while any(each.outcome == "cancelled" for each in samples):
        if time.perf_counter() - began > trial.give_up_seconds:
            break
        for output in engine.step():
            sample = samples[output.request_id]
            if output.token:
                sample.arrivals.append(time.perf_counter())
                sample.tokens += 1
            if output.is_last:
                sample.outcome = "lost" if output.failure else "ok"
    seconds = time.perf_counter() - began
    for number in range(len(asks)):
        engine.cancel(number)
    while engine.busy:
        engine.step()
    return samples, seconds
