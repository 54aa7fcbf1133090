"""The engine's process. It takes requests from a socket, and ends when that closes."""

import ctypes
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from launcher.engine.children.spawn import shun_pytorch
from launcher.engine.execution.process_setup import prepare_process
from launcher.engine.protocol.messages import LENGTH, Cancel, Start, Update, frame
from launcher.engine.scheduling.guard import POLL_SECONDS
from launcher.errors import LaunchError
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge

if TYPE_CHECKING:
    from launcher.engine.execution.engine import Engine

_PR_SET_PDEATHSIG = 1


def main(descriptor: int) -> None:
    # The server decides when to stop: a signal to the whole group must still let it drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("launcher").setLevel(logging.INFO)
    connection = socket.socket(fileno=descriptor)
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(connection, inbox), daemon=True).start()

    def send(message: object) -> None:
        try:
            connection.sendall(frame(message))
        except OSError:
            os._exit(0)

    try:
        engine = _start(inbox.get(), send)
    except LaunchError as error:
        send(error)
    else:
        _serve(engine, inbox, send)


def _start(order: Start, send: Callable[[object], None]) -> "Engine":
    prepare_process(order.plan)
    shun_pytorch()
    from launcher.engine.execution.startup import start_engine

    gauge, pids = make_gauge(order.plan.hardware, this_host({})), (os.getppid(), os.getpid())
    engine, readback = start_engine(order.plan, order.folders, lambda: gauge(pids))
    send(readback)
    return engine


def _serve(engine: "Engine", inbox: "SimpleQueue[Any]", send: Callable[[object], None]) -> None:
    reported = beat = 0.0

    def heartbeat() -> None:
        nonlocal beat
        if time.monotonic() - beat > 1:
            beat = time.monotonic()
            send(Update())

    engine.on_progress(heartbeat)
    engine.on_start = lambda request_ids: send(Update(started=request_ids))
    while True:
        changed = _take(engine, inbox)
        outputs = engine.step()
        changed |= not engine.busy or any(output.is_last for output in outputs)
        if changed or time.monotonic() - reported > POLL_SECONDS:
            reported = time.monotonic()
            send(Update(outputs, stats=engine.stats()))
        elif outputs:
            send(Update(outputs))


def _take(engine: "Engine", inbox: "SimpleQueue[Any]") -> bool:
    """Hand over every message that has come. An idle engine waits a little for one."""
    taken = False
    while True:
        try:
            message = inbox.get(not (engine.busy or taken), POLL_SECONDS)
        except Empty:
            return taken
        taken = True
        if isinstance(message, Cancel):
            engine.cancel(message.request_id)
        else:
            engine.add(message)


def _receive(connection: socket.socket, inbox: "SimpleQueue[Any]") -> None:
    try:
        with connection.makefile("rb") as stream:
            while header := stream.read(LENGTH.size):
                inbox.put(pickle.loads(stream.read(*LENGTH.unpack(header))))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
