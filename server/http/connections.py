"""A bounded number of connections, each in bounded memory.

uvicorn accepts everyone, buffers 320 KiB of each body and reads headers of any length. Here clients
beyond the bound wait in the kernel's backlog, and nothing is read before it can be passed on.
Headers have a deadline, and idle or slow clients give their places to those that wait.
"""

import asyncio
import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from launcher.settings.sizes import KIB
from server.api.common.errors import ApiError
from server.http.request_memory import PIECE_BYTES

CONNECTION_BYTES = 64 * KIB  # its objects and tasks, its headers, and one read or write
MAX_CONNECTIONS = 2048
MAX_HEADER_BYTES = 16 * KIB
MAX_HEADERS = 100
HEADER_SECONDS = 10  # for a request's headers, and for a new connection's first byte
IDLE_SECONDS = 5  # a client that was silent this long gives its place to one that waits
MIN_IDLE_SECONDS = 0.5  # IDLE_SECONDS shrinks to this while many clients wait
MIN_BODY_BYTES_PER_SECOND = 4 * KIB  # a slower upload counts as silent for the time that it loses
_PATIENCE_DECAY = 0.9  # for each client that has to give way

_BUFFER = memoryview(bytearray(PIECE_BYTES))  # one loop reads for all, and parses at once


class ConnectionLimiter:
    """Accepts clients while fewer than `limit` connections are open.

    `unread_seconds` is how long a client may leave a response unread before it is dropped.
    """

    def __init__(self, limit: int, unread_seconds: float) -> None:
        self.limit = limit
        self.unread_seconds = unread_seconds
        self._open: set[Connection] = set()
        self._place_freed = asyncio.Event()
        self._patience_seconds: float = IDLE_SECONDS

    @property
    def crowded(self) -> bool:
        """Whether so few places are left that connections are no longer kept alive."""
        return len(self._open) > self.limit * 7 // 8

    async def admit(self, listener: socket.socket, connect: Callable[[], "Connection"]) -> None:
        """Accept clients until this task is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # out of descriptors, or the client has gone
                await asyncio.sleep(0.05)
                continue
            await self._make_room()
            with suppress(OSError):
                await loop.connect_accepted_socket(connect, client)

    def enter(self, connection: "Connection") -> None:
        self._open.add(connection)

    def leave(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self._place_freed.set()

    def drop_all(self) -> None:
        for connection in list(self._open):
            connection.transport.abort()

    async def _make_room(self) -> None:
        """Wait for a free place, and drop the idlest client if it has been idle for too long.

        The patience shrinks while the crowd lasts. Otherwise a backlog of slow clients would hold
        up everyone behind it for IDLE_SECONDS with each `limit` of them.
        """
        if not self.crowded:
            self._patience_seconds = IDLE_SECONDS
        while len(self._open) >= self.limit:
            idlest = max(self._open, key=Connection.idle_seconds)
            if idlest.idle_seconds() > self._patience_seconds:
                idlest.transport.abort()
                shorter = self._patience_seconds * _PATIENCE_DECAY
                self._patience_seconds = max(shorter, MIN_IDLE_SECONDS)
            self._place_freed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._place_freed.wait(), 0.25)


class Connection(HttpToolsProtocol, asyncio.BufferedProtocol):
    """uvicorn's HTTP protocol, with bounds on its buffers and headers, and with deadlines."""

    def __init__(self, limiter: ConnectionLimiter, **options: Any) -> None:
        super().__init__(**options)
        self._limiter = limiter
        self._last_activity = time.monotonic()
        self._header_bytes = 0
        self._pipelined = False
        self._unread_timer: asyncio.TimerHandle | None = None
        self._deadline: asyncio.TimerHandle | None = None  # while no request is being served

    def idle_seconds(self) -> float:
        """Return how long we have waited for the client, or 0 while it waits for us.

        Only a body's bytes count as activity, so trickling anything else keeps no place. An unread
        generation keeps its place until `unread_seconds`: those never take all of the places.
        """
        if self._is_responding and (
            not self.flow.write_paused or "output_processor" in self.cycle.scope
        ):
            return 0
        return time.monotonic() - self._last_activity

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(PIECE_BYTES)
        self._limiter.enter(self)
        self._set_deadline(HEADER_SECONDS, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_unread_timer()
        self._clear_deadline()
        self._limiter.leave(self)

    def pause_writing(self) -> None:
        """Start the deadline for reading. Without it, a client could hold its memory for ever."""
        super().pause_writing()
        self._last_activity = time.monotonic()
        self._unread_timer = self.loop.call_later(
            self._limiter.unread_seconds, self.transport.abort
        )

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_unread_timer()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        if self._pipelined:
            return
        self._header_bytes += nbytes
        self.data_received(bytes(_BUFFER[:nbytes]))
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()

    def on_message_begin(self) -> None:
        """Start the headers' deadline, or drop a pipelined request, as RFC 9112 allows."""
        if self._is_responding:
            self._pipelined = True
            self.cycle.keep_alive = False
        else:
            self._last_activity = time.monotonic()
            self._set_deadline(HEADER_SECONDS, self._refuse_slow_headers)
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) < MAX_HEADERS:
            super().on_header(name, value)
        elif not self._pipelined:
            self._refuse_headers()

    def on_headers_complete(self) -> None:
        if not self._pipelined and not self.transport.is_closing():
            self._clear_deadline()
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._is_receiving_body:
            earned_seconds = len(body) / MIN_BODY_BYTES_PER_SECOND
            self._last_activity = min(self._last_activity + earned_seconds, time.monotonic())
            super().on_body(body)
            self.flow.pause_reading()  # until the application asks for more

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if self._is_receiving_body:
            super().on_message_complete()
            if self._limiter.crowded and not self.cycle.response_started:
                self.cycle.keep_alive = False
        elif (
            self._limiter.crowded and not self._is_responding
        ):  # it was refused before its body came
            self.transport.close()

    def on_response_complete(self) -> None:
        self._last_activity = time.monotonic()
        # Any byte cancels uvicorn's own timer, even a blank line or the rest of a refused body.
        self._set_deadline(self.timeout_keep_alive, self.transport.abort)
        super().on_response_complete()

    @property
    def _is_receiving_body(self) -> bool:
        return bool(self.cycle and self.cycle.more_body and not self.cycle.response_complete)

    @property
    def _is_responding(self) -> bool:
        return bool(self.cycle and not self.cycle.more_body and not self.cycle.response_complete)

    def _cancel_unread_timer(self) -> None:
        if self._unread_timer:
            self._unread_timer.cancel()

    def _set_deadline(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._clear_deadline()
        self._deadline = self.loop.call_later(seconds, on_expiry)

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def _refuse_slow_headers(self) -> None:
        message = f"The request's headers took over {HEADER_SECONDS:g} s. Send it again."
        self._refuse(ApiError(408, "timeout", message))

    def _refuse_headers(self) -> None:
        message = f"Send at most {MAX_HEADERS} headers, of {MAX_HEADER_BYTES} bytes together."
        self._refuse(ApiError(431, "headers_too_large", message))

    def _refuse(self, error: ApiError) -> None:
        if self.transport.is_closing():
            return
        body = json.dumps(error.body).encode()
        head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(STATUS_LINE[error.status] + head % len(body) + body)
        self.transport.close()
