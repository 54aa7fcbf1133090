"""The connection between rank 0 and one other rank, and the watch over it."""

import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from launcher.engine.distributed import wire
from launcher.settings.sizes import KIB, MIB

M = TypeVar("M")

_LENGTH = struct.Struct("!I")
_GREETING_BYTES, _MAX_BYTES = 64 * KIB, 64 * MIB
_GREETING_SECONDS = 5
_BEATS = 5  # in one timeout


class ControlChannel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._deadline: float | None = time.monotonic() + _GREETING_SECONDS
        self._inbox: SimpleQueue[wire.Message] = SimpleQueue()
        self._sending = threading.Lock()

    def send(self, message: wire.Message) -> int:
        """Returns its size. A connection that breaks is the reader's to report."""
        data = wire.encode(message)
        with self._sending, suppress(OSError):
            self.socket.sendall(_LENGTH.pack(len(data)) + data)
        return _LENGTH.size + len(data)

    def expect(self, kind: type[M]) -> M:
        """Before `watch`: a stranger gets little memory and time. Raises OSError or ValueError."""
        if not isinstance(message := self._read(_GREETING_BYTES), kind):
            raise ValueError("it is out of turn")
        return message

    def watch(self, timeout: float, on_lost: Callable[[str], None]) -> None:
        """Threads do it, since the caller may be waiting in MLX for a rank that is gone."""
        self._deadline = None
        self.socket.settimeout(timeout)
        threading.Thread(target=self._beat, args=[timeout / _BEATS], daemon=True).start()
        threading.Thread(target=lambda: on_lost(self._listen(timeout)), daemon=True).start()

    def receive(self, timeout: float) -> wire.Message | None:
        try:
            return self._inbox.get(timeout=timeout)
        except Empty:
            return None

    def _beat(self, seconds: float) -> None:
        while True:
            self.send(wire.Beat())
            time.sleep(seconds)

    def _listen(self, timeout: float) -> str:
        """Returns what has become of the other rank."""
        try:
            while not isinstance(message := self._read(_MAX_BYTES), wire.Failed):
                if not isinstance(message, wire.Beat):
                    self._inbox.put(message)
        except TimeoutError:
            return f"has been silent for {timeout:g} s (cluster.timeout)."
        except OSError:
            return "has ended."
        except ValueError:
            return "has sent a message that cannot be read."
        return f"has failed: {' '.join(message.message.split())[:1000]}"

    def _read(self, most_bytes: int) -> wire.Message:
        (size,) = _LENGTH.unpack(self._exactly(_LENGTH.size))
        if size > most_bytes:
            raise ValueError("it is too long")
        return wire.decode(self._exactly(size))

    def _exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if self._deadline:
                self.socket.settimeout(max(self._deadline - time.monotonic(), 0))
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionResetError
            data += more
        return bytes(data)
