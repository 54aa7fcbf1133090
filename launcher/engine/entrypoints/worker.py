"""The engine process: a child of the server that receives requests and sends back outputs."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from launcher import progress
from launcher.engine.core.phases import phase, phase_seconds
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.model.light_import import import_models_only
from launcher.engine.protocol.messages import Cancel, Lend, Start, Stop, Update
from launcher.engine.protocol.stats import EngineInfo
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import Reading, make_gauge
from launcher.ipc.parent import Parent

if TYPE_CHECKING:
    from launcher.engine.core.engine import Engine
    from launcher.engine.core.pooling_engine import PoolingEngine


def main(parent: Parent) -> None:
    """Start the engine, report its `EngineInfo`, and serve until the parent sends `Stop`."""
    start: Start = parent.receive()
    logging.basicConfig(format=f"{start.label}%(message)s")
    logging.getLogger("launcher").setLevel(logging.INFO)
    progress.prefix.set(start.label)
    with phase("imports"):
        prepare_process(start.config)
        import_models_only()
        import_module("launcher.engine.core.startup")
    with _start_engine(start, parent) as (engine, engine_info):
        parent.send(replace(engine_info, phase_seconds=phase_seconds()))
        _serve(engine, parent)
    parent.send(Stop())


@contextmanager
def _start_engine(
    start: Start, parent: Parent
) -> Iterator[tuple["Engine | PoolingEngine", EngineInfo]]:
    """Start the engine for the model's task."""
    if start.config.estimate.model_spec.pooling:
        from launcher.engine.core.pooling_startup import start_pooling_engine

        yield start_pooling_engine(
            start.config,
            start.folders[0],
            _memory_reader(start),
            start.overhead_bytes,
            start.earlier,
        )
        return
    with _start_generating(start, parent) as (engine, engine_info):
        assert start.vocabulary
        if not start.earlier:  # a reload leaves them to the first request with a grammar
            with phase("grammar tables"):
                engine.use_vocabulary(start.vocabulary)
        yield engine, engine_info


def _start_generating(
    start: Start, parent: Parent
) -> AbstractContextManager[tuple["Engine", EngineInfo]]:
    """Start a single engine, or one rank of a cluster."""
    if start.config.parallel:
        from launcher.engine.distributed.rank import Rank

        return Rank(start, _memory_reader(start), parent.send, parent.offer).running()
    if start.earlier:
        from launcher.engine.core.reload import reload_engine

        return nullcontext(reload_engine(start, _memory_reader(start)))
    from launcher.engine.core.startup import start_engine

    return nullcontext(
        start_engine(start.config, start.folders, _memory_reader(start), start.overhead_bytes)
    )


def _memory_reader(start: Start) -> Callable[[], Reading]:
    """Return a function that measures the memory that counts against this engine's budget.

    The parent process counts too, on every node of a cluster as well. With several models the
    budget is only this model's share, and what the server uses above its estimate counts instead.
    """
    gauge = make_gauge(start.config.hardware, this_host({}))
    counts_parent = start.config.estimate.with_server or start.config.parallel
    pids = [os.getpid(), os.getppid()] if counts_parent else [os.getpid()]

    def read() -> Reading:
        reading = gauge(pids)
        if not reading.footprint_bytes:
            return reading
        return replace(reading, footprint_bytes=reading.footprint_bytes + start.server_excess_bytes)

    return read


def _serve(engine: "Engine | PoolingEngine", parent: Parent) -> None:
    """Step the engine and send its outputs to the parent, until the parent sends `Stop`."""
    last_stats_time = 0.0
    last_heartbeat_time = 0.0

    def heartbeat() -> None:
        nonlocal last_heartbeat_time
        if time.monotonic() - last_heartbeat_time > 1:
            last_heartbeat_time = time.monotonic()
            parent.send(Update())

    engine.on_progress(heartbeat)
    engine.on_start = lambda request_ids: parent.send(Update(started=request_ids))
    while (num_messages := _handle_messages(engine, parent)) is not None:
        outputs = engine.step()
        changed = num_messages or not engine.busy or any(output.is_last for output in outputs)
        if changed or time.monotonic() - last_stats_time > POLL_SECONDS:
            last_stats_time = time.monotonic()
            parent.send(Update(outputs, stats=engine.stats(), taken=num_messages))
        elif outputs:
            parent.send(Update(outputs))
    engine.flush(heartbeat)  # finishes the prompt cache's writes to disk
    parent.send(Update(stats=engine.stats()))  # the server keeps the final counters


def _handle_messages(engine: "Engine | PoolingEngine", parent: Parent) -> int | None:
    """Pass the parent's pending messages to the engine. Return their number, or None for `Stop`.

    If the engine is idle, wait up to POLL_SECONDS for the first message.
    """
    num_messages = 0
    while message := parent.receive(0 if engine.busy or num_messages else POLL_SECONDS):
        if isinstance(message, Stop):
            return None
        num_messages += 1
        if isinstance(message, Cancel):
            engine.cancel(message.request_id)
        elif isinstance(message, Lend):
            engine.loan_bytes = message.loan_bytes
        else:
            for request in message.requests:
                engine.add(request)
    return num_messages
