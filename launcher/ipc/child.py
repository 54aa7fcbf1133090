"""The one way to start a child process and talk to it.

A child is a module with a `main(parent)`. The two sides exchange pickles over a socket pair, a
LaunchError that ends `main` reaches the parent as its last message, and a child ends when the
socket closes.
"""

import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any, Self

from launcher.errors import LaunchError
from launcher.installation import INSTALL_ROOT

LENGTH = struct.Struct("!Q")

_BOOT = (
    "import sys; sys.path.append(sys.argv[1]);"
    "from launcher.ipc.parent import run; run(sys.argv[2], int(sys.argv[3]))"
)


class ChildEnded(LaunchError):
    """The child went without an answer. The message is its last words."""


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def read_message(stream: IO[bytes]) -> Any:
    if len(header := stream.read(LENGTH.size)) < LENGTH.size:
        raise EOFError
    return pickle.loads(stream.read(*LENGTH.unpack(header)))


def _without_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """Leave out our own variables, which may hold keys. A child is sent its settings."""
    return {
        name: value for name, value in environ.items() if not name.upper().startswith("LAUNCH_")
    }


class Child:
    def __init__(self, module: str, environ: Mapping[str, str], *, quiet: bool = True) -> None:
        """A quiet child is kept from the terminal: from its output, and from its Ctrl-C."""
        self.socket, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working directory, and any server.py in it, off the import path.
            boot = [sys.executable, "-P", "-c", _BOOT, str(INSTALL_ROOT)]
            self.process = subprocess.Popen(
                [*boot, module, str(theirs.fileno())],
                env=_without_settings(environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if quiet else None,
                stderr=subprocess.STDOUT if quiet else None,
                pass_fds=[theirs.fileno()],
                process_group=0 if quiet else None,
            )
        self._stream = self.socket.makefile("rb")
        self._last_line: deque[bytes] = deque(maxlen=1)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: object) -> None:
        self.socket.settimeout(None)
        try:
            self.socket.sendall(frame(message))
        except ConnectionError:
            raise self._ended() from None

    def receive(self, timeout: float | None = None) -> Any:
        """After a TimeoutError the child can only be closed."""
        self.socket.settimeout(timeout)
        try:
            message = read_message(self._stream)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise self._ended() from None
        if isinstance(message, LaunchError):
            raise message
        return message

    def check(self) -> None:
        """Raise why a child that sends nothing has ended, if it has."""
        if self.process.poll() is not None:
            self.receive()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._stream.close()
        self.socket.close()

    @property
    def ending(self) -> str:
        status = self.process.wait()
        if status == -signal.SIGALRM:
            return "a time-out"
        return f"signal {-status}" if status < 0 else f"status {status}"

    def _ended(self) -> ChildEnded:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.close()
        self._listener.join(1)
        words = b"".join(self._last_line).decode(errors="replace")
        return ChildEnded(words or f"it ended with {self.ending}")

    def _listen(self) -> None:
        if output := self.process.stdout:
            with output:
                self._last_line.extend(filter(None, map(bytes.strip, output)))


def ask(module: str, question: object, environ: Mapping[str, str]) -> Any:
    """Put one question to a short-lived child."""
    with Child(module, environ) as child:
        child.send(question)
        return child.receive()
