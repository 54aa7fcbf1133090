"""The child's side of `child.py`: its start-up, and its connection to the parent."""

import ctypes
import importlib
import logging
import os
import selectors
import signal
import socket
import sys
import threading
from queue import Empty, SimpleQueue
from typing import Any

from launcher.errors import LaunchError
from launcher.ipc.child import frame, read_message

_PR_SET_PDEATHSIG = 1


class Parent:
    """A child's connection to its parent. The process exits when the connection breaks."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._send_lock = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        try:
            with self._send_lock:
                self._socket.sendall(frame(message))
        except OSError:
            os._exit(0)

    def offer(self, message: object) -> None:
        """Send a small message without blocking. Drop it if the parent has stopped reading."""
        with selectors.DefaultSelector() as selector:  # select() takes no descriptor above 1023
            selector.register(self._socket, selectors.EVENT_WRITE)
            if selector.select(0):
                self.send(message)

    def receive(self, timeout: float | None = None) -> Any:
        """Return the next message, or None if none arrives within `timeout` seconds."""
        try:
            return self._inbox.get(timeout=timeout)
        except Empty:
            return None

    def _listen(self) -> None:
        try:
            with self._socket.makefile("rb") as stream:
                while True:
                    self._inbox.put(read_message(stream))
        except (EOFError, OSError):
            os._exit(0)
        except Exception:
            logging.exception("A message from the parent could not be read")
            os._exit(1)


def shun_pytorch() -> None:
    """Make `import torch` fail in this process.

    transformers imports PyTorch wherever it is installed, which takes seconds and hundreds of MiB.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


def run(module: str, descriptor: int) -> None:
    """Run `main` of `module` in this child process. `descriptor` is the socket to the parent."""
    # The parent decides when to stop: a signal to the whole group must still let a server drain.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    # Ask Linux to kill this process when the parent dies. The reader thread would not see the
    # socket close while native code holds the GIL.
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    shun_pytorch()
    main = importlib.import_module(module).main
    parent = Parent(descriptor)
    try:
        main(parent)
    except LaunchError as error:
        parent.send(error)
        sys.exit(error.exit_status)
