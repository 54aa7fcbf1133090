"""The TCP connection between rank 0 and one other rank, with heartbeats to detect its loss."""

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
_MAX_BYTES = 64 * MIB
_HANDSHAKE_BYTES = 64 * KIB
_HANDSHAKE_SECONDS = 5
_HEARTBEATS_PER_TIMEOUT = 5


class ControlChannel:
    """Carries `wire` messages. Use `expect` in the handshake, and then `watch` and `receive`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._deadline: float | None = time.monotonic() + _HANDSHAKE_SECONDS
        self._inbox: SimpleQueue[wire.Message] = SimpleQueue()
        self._send_lock = threading.Lock()

    def send(self, message: wire.Message) -> int:
        """Send a message, and return its size in bytes. The reader thread reports any failure."""
        data = wire.encode(message)
        with self._send_lock, suppress(OSError):
            self.socket.sendall(_LENGTH.pack(len(data)) + data)
        return _LENGTH.size + len(data)

    def expect(self, kind: type[M]) -> M:
        """Read the next handshake message, which must be a `kind`, or raise OSError or ValueError.

        The peer is not authenticated yet, so the message's size and the total time are limited.
        """
        message = self._read(_HANDSHAKE_BYTES)
        if not isinstance(message, kind):
            raise ValueError("it is out of turn")
        return message

    def watch(self, timeout: float, on_lost: Callable[[str], None]) -> None:
        """Start sending heartbeats and reading messages. Call `on_lost` if the peer is lost.

        Both run on threads, since the caller may be blocked in MLX on a rank that is gone.
        """
        self._deadline = None
        self.socket.settimeout(timeout)
        threading.Thread(
            target=self._send_heartbeats, args=[timeout / _HEARTBEATS_PER_TIMEOUT], daemon=True
        ).start()
        threading.Thread(target=lambda: on_lost(self._listen(timeout)), daemon=True).start()

    def receive(self, timeout: float) -> wire.Message | None:
        """Return the next message, or None if none arrives within `timeout` seconds."""
        try:
            return self._inbox.get(timeout=timeout)
        except Empty:
            return None

    def _send_heartbeats(self, seconds: float) -> None:
        while True:
            self.send(wire.Beat())
            time.sleep(seconds)

    def _listen(self, timeout: float) -> str:
        """Queue incoming messages until the peer is lost, and then return what became of it."""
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

    def _read(self, max_bytes: int) -> wire.Message:
        (size,) = _LENGTH.unpack(self._read_exactly(_LENGTH.size))
        if size > max_bytes:
            raise ValueError("it is too long")
        return wire.decode(self._read_exactly(size))

    def _read_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if self._deadline:
                self.socket.settimeout(max(self._deadline - time.monotonic(), 0))
            received = self.socket.recv(size - len(data))
            if not received:
                raise ConnectionResetError
            data += received
        return bytes(data)
