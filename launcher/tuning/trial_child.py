"""The child process of `launch tune`. It keeps a model loaded, and runs each trial on it."""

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
    """One round to run: the engine's configuration, the model's folders and the requests."""

    config: EngineConfig
    folders: list[Path]
    requests: list[BenchRequest]
    give_up_seconds: float


def main(parent: Parent) -> None:
    """Run trials until the parent ends this process.

    For each trial, send None when the warm-up is over, and then the samples and the seconds taken.
    """
    trial: Trial = parent.receive()
    prepare_process(trial.config)
    from launcher.engine.core.startup import restart_engine, start_engine

    gauge = make_gauge(trial.config.hardware, this_host({}))
    pids = [os.getpid()]
    engine, _ = start_engine(trial.config, trial.folders, lambda: gauge(pids), use_disk=False)
    while True:
        # The warm-up also fills the prompt cache, as earlier requests to a server would have.
        _run_requests(
            engine,
            [
                BenchRequest(request.shared_tokens + 8, 4, request.shared_tokens)
                for request in trial.requests[:2]
            ],
            trial,
        )
        parent.send(None)
        parent.send(_run_requests(engine, trial.requests, trial))
        trial = parent.receive()
        engine, _ = restart_engine(engine, trial.config, lambda: gauge(pids))


def _run_requests(
    engine: "Engine", requests: list[BenchRequest], trial: Trial
) -> tuple[list[Sample], float]:
    """Run the requests together on random tokens, and return their samples and the seconds taken.

    Requests that are unfinished after `trial.give_up_seconds` count as cancelled.
    """
    vocabulary = range(trial.config.estimate.model_spec.vocab_size)
    prompts = [
        Random(0).choices(vocabulary, k=request.shared_tokens)
        + Random().choices(vocabulary, k=request.prompt_tokens - request.shared_tokens)
        for request in requests
    ]
    began = time.perf_counter()
    samples = [Sample(began, outcome="cancelled") for _ in requests]
    for number, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
        engine.add(Request(number, prompt, request.max_tokens, boundaries=(request.shared_tokens,)))
    while any(sample.outcome == "cancelled" for sample in samples):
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
    for number in range(len(requests)):
        engine.cancel(number)
    while engine.busy:
        engine.step()
    return samples, seconds
