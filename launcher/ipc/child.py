"""Start a child process and exchange messages with it. `parent.py` is the child's side.

A child is a module with a `main(parent)`. The two sides exchange pickles over a socket pair. If
`main` raises a LaunchError, the parent receives the error as the last message. A child exits when
the socket closes.
"""

import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, Self

from launcher.errors import LaunchError
from launcher.installation import INSTALL_ROOT

LENGTH = struct.Struct("!Q")  # precedes each pickle, and gives its size in bytes

_BOOT = (
    "import sys; sys.path.append(sys.argv[1]);"
    "from launcher.ipc.parent import run; run(sys.argv[2], int(sys.argv[3]))"
)


class ChildEnded(LaunchError):
    """The child exited without replying. The message is its last line of output, if it has one."""


def frame(message: object) -> bytes:
    """Pickle a message, and prefix it with its length."""
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def read_message(stream: IO[bytes]) -> Any:
    """Read one framed message. Raise EOFError if the stream has ended."""
    header = stream.read(LENGTH.size)
    if len(header) < LENGTH.size:
        raise EOFError
    return pickle.loads(stream.read(*LENGTH.unpack(header)))


def _without_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """Drop the LAUNCH_* variables, which may hold API keys. A child gets settings by message."""
    return {
        name: value for name, value in environ.items() if not name.upper().startswith("LAUNCH_")
    }


class Child:
    """The parent's handle on a child process."""

    def __init__(
        self,
        module: str,
        environ: Mapping[str, str],
        *,
        quiet: bool = True,
        files: Sequence[int] = (),
    ) -> None:
        """Start a process that runs `main` of `module`.

        A `quiet` child does not write to the terminal, and does not receive the terminal's Ctrl-C.
        It inherits the descriptors in `files`.
        """
        self.socket, child_socket = socket.socketpair()
        with child_socket:
            # -P keeps the working directory, and any server.py in it, off the import path.
            boot = [sys.executable, "-P", "-c", _BOOT, str(INSTALL_ROOT)]
            self.process = subprocess.Popen(
                [*boot, module, str(child_socket.fileno())],
                env=_without_settings(environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if quiet else None,
                stderr=subprocess.STDOUT if quiet else None,
                pass_fds=[child_socket.fileno(), *files],
                process_group=0 if quiet else None,
            )
        self._stream = self.socket.makefile("rb")
        self._last_line: deque[bytes] = deque(maxlen=1)
        self._output_reader = threading.Thread(target=self._read_output, daemon=True)
        self._output_reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: object) -> None:
        self.socket.settimeout(None)
        try:
            self.socket.sendall(frame(message))
        except ConnectionError:
            raise self._exit_error() from None

    def receive(self, timeout: float | None = None) -> Any:
        """Return the next message, or raise it if it is a LaunchError.

        After a TimeoutError the stream is unusable, and the child can only be closed.
        """
        self.socket.settimeout(timeout)
        try:
            message = read_message(self._stream)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise self._exit_error() from None
        if isinstance(message, LaunchError):
            raise message
        return message

    def check(self) -> None:
        """If the child has exited, raise the reason. Use this for a child that sends no replies."""
        if self.process.poll() is not None:
            self.receive()

    def close(self) -> None:
        """Kill the child, and close the connection."""
        self.process.kill()
        self.process.wait()
        self._stream.close()
        self.socket.close()

    @property
    def ending(self) -> str:
        """Wait for the child to exit, and describe how it did, for an error message."""
        status = self.process.wait()
        if status == -signal.SIGALRM:
            return "a time-out"
        return f"signal {-status}" if status < 0 else f"status {status}"

    def _exit_error(self) -> ChildEnded:
        """Clean up after the connection broke, and return the error to raise."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.close()
        self._output_reader.join(1)
        last_line = b"".join(self._last_line).decode(errors="replace")
        return ChildEnded(last_line or f"it ended with {self.ending}")

    def _read_output(self) -> None:
        """Drain a quiet child's output, and keep the last line that is not blank."""
        if output := self.process.stdout:
            with output:
                self._last_line.extend(filter(None, map(bytes.strip, output)))


def ask(module: str, question: object, environ: Mapping[str, str]) -> Any:
    """Start a child, send it one message, and return its reply."""
    with Child(module, environ) as child:
        child.send(question)
        return child.receive()
