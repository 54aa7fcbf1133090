"""A child that runs the engine for a server."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher import progress
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.messages import Cancel, Start, Stop, Update
from launcher.engine.protocol.stats import EngineInfo
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import Reading, make_gauge
from launcher.ipc.parent import Parent

if TYPE_CHECKING:
    from launcher.engine.core.engine import Engine


def main(parent: Parent) -> None:
    order: Start = parent.receive()
    logging.basicConfig(format=f"{order.label}%(message)s")
    logging.getLogger("launcher").setLevel(logging.INFO)
    progress.prefix.set(order.label)
    prepare_process(order.config)
    with _running(order, parent) as (engine, readback):
        assert order.vocabulary
        engine.use_vocabulary(order.vocabulary)
        parent.send(readback)
        _serve(engine, parent)
    parent.send(Stop())


def _running(order: Start, parent: Parent) -> AbstractContextManager[tuple["Engine", EngineInfo]]:
    if order.config.parallel:
        from launcher.engine.distributed.rank import Rank

        return Rank(order, _reader(order), parent.send, parent.offer).running()
    from launcher.engine.core.startup import start_engine

    return nullcontext(
        start_engine(order.config, order.folders, _reader(order), order.overhead_bytes)
    )


def _reader(order: Start) -> Callable[[], Reading]:
    """It reads what counts against this engine's budget, or its share of one."""
    gauge = make_gauge(order.config.hardware, this_host({}))
    with_parent = order.config.estimate.with_server or order.config.parallel
    pids = [os.getpid(), os.getppid()] if with_parent else [os.getpid()]

    def read() -> Reading:
        own = (reading := gauge(pids)).footprint_bytes
        return replace(reading, footprint_bytes=own and own + order.server_excess_bytes)

    return read


def _serve(engine: "Engine", parent: Parent) -> None:
    reported = beat = 0.0

    def heartbeat() -> None:
        nonlocal beat
        if time.monotonic() - beat > 1:
            beat = time.monotonic()
            parent.send(Update())

    engine.on_progress(heartbeat)
    engine.on_start = lambda request_ids: parent.send(Update(started=request_ids))
    while (taken := _take(engine, parent)) is not None:
        outputs = engine.step()
        changed = taken or not engine.busy or any(output.is_last for output in outputs)
        if changed or time.monotonic() - reported > POLL_SECONDS:
            reported = time.monotonic()
            parent.send(Update(outputs, stats=engine.stats(), taken=taken))
        elif outputs:
            parent.send(Update(outputs))
    engine.flush(heartbeat)
    parent.send(Update(stats=engine.stats()))  # its counters outlive it


def _take(engine: "Engine", parent: Parent) -> int | None:
    """Hand over the messages that have come, and count them; None is the order to stop.

    An idle engine waits a little.
    """
    taken = 0
    while message := parent.receive(0 if engine.busy or taken else POLL_SECONDS):
        if isinstance(message, Stop):
            return None
        taken += 1
        if isinstance(message, Cancel):
            engine.cancel(message.request_id)
        else:
            for request in message.requests:
                engine.add(request)
    return taken
