"""Sending an answer, streamed or whole, for as long as its client is there."""

import asyncio
import time
from collections.abc import Coroutine, Iterable
from typing import Any

from starlette.types import Receive, Scope, Send

from server.api.common.encoding import pieces
from server.api.common.errors import ApiError
from server.api.common.writer import Writer
from server.http.request_memory import PIECE_BYTES
from server.requests.output_processor import OutputProcessor

KEEP_ALIVE_SECONDS = 2.0
_HEADERS_AFTER_SECONDS = 0.5  # until then, a failure can still be an HTTP status
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ResponseSender:
    """It writes a piece at a time, so a slow reader never has much buffered for it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._unsent = bytearray()
        self._written = time.monotonic()

    async def json(self, body: object) -> None:
        length = b"%d" % sum(map(len, pieces(body)))
        await self._start([(b"content-type", b"application/json"), (b"content-length", length)])
        await self._write(pieces(body))
        await self._flush(more=False)

    async def answer(self, generation: OutputProcessor, writer: Writer, stream: bool) -> None:
        self._scope["generation"] = generation
        generation.start()
        try:
            await self._while_connected(
                (self._stream if stream else self._whole)(generation, writer)
            )
        finally:
            generation.cancel()

    async def _while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        async def client_leaves() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass

        working, leaving = asyncio.create_task(work), asyncio.create_task(client_leaves())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
        finally:
            working.cancel()
            leaving.cancel()

    async def _whole(self, generation: OutputProcessor, writer: Writer) -> None:
        while not generation.done:
            for step in await generation.steps():
                writer.keep(step)
        await self.json(writer.whole(generation.usage))

    async def _stream(self, generation: OutputProcessor, writer: Writer) -> None:
        steps = await generation.steps(_HEADERS_AFTER_SECONDS)
        while not steps and generation.held:
            steps = await generation.steps(_HEADERS_AFTER_SECONDS)
        await self._start(_STREAM_HEADERS)
        try:
            await self._write(writer.begin(generation.usage))
            while True:
                for step in steps:
                    await self._write(writer.stream(step))
                if generation.done:
                    break
                if not self._unsent and not (steps and self._quiet_seconds < KEEP_ALIVE_SECONDS):
                    await self._write(writer.keep_alive())
                await self._flush()
                steps = await generation.steps(KEEP_ALIVE_SECONDS - self._quiet_seconds)
            await self._write(writer.end(generation.usage))
        except Exception as cause:
            generation.cancel()
            error = self._scope["error"] = ApiError.wrap(cause)
            await self._write(writer.fail(error))
        await self._flush(more=False)

    @property
    def _quiet_seconds(self) -> float:
        return time.monotonic() - self._written

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: Iterable[bytes]) -> None:
        for piece in data:
            self._unsent += piece
            if len(self._unsent) >= PIECE_BYTES:
                await self._flush()

    async def _flush(self, more: bool = True) -> None:
        if self._unsent or not more:
            body, self._unsent = bytes(self._unsent), bytearray()
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
            self._written = time.monotonic()
