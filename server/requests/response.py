"""Sending a response, streaming or not, for as long as its client stays connected."""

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
from server.requests.pooling_request import PoolingOutputProcessor

KEEP_ALIVE_SECONDS = 2.0
_HEADERS_AFTER_SECONDS = 0.5  # until then, a failure can still be an HTTP status
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ResponseSender:
    """Writes a response in small pieces, so that a slow reader never has much buffered for it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._unsent = bytearray()
        self._last_write_time = time.monotonic()

    async def json(self, body: object) -> None:
        length = b"%d" % sum(map(len, pieces(body)))
        await self._send_headers(
            [(b"content-type", b"application/json"), (b"content-length", length)]
        )
        await self._write(pieces(body))
        await self._flush(more=False)

    async def answer(self, output_processor: OutputProcessor, writer: Writer, stream: bool) -> None:
        """Run the request and send its completions. They are cancelled if the client leaves."""
        self._scope["output_processor"] = output_processor
        output_processor.start()
        try:
            await self._while_connected(
                (self._send_stream if stream else self._send_complete)(output_processor, writer)
            )
        finally:
            output_processor.cancel()

    async def answer_pooled(self, output_processor: PoolingOutputProcessor) -> None:
        """Run a pooling request and send its outputs. It is cancelled if the client leaves."""

        async def run_and_send() -> None:
            await self.json(await output_processor.run())

        self._scope["output_processor"] = output_processor
        await self._while_connected(run_and_send())

    async def _while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` until it finishes or the client disconnects."""

        async def client_leaves() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass

        working = asyncio.create_task(work)
        leaving = asyncio.create_task(client_leaves())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
        finally:
            working.cancel()
            leaving.cancel()

    async def _send_complete(self, output_processor: OutputProcessor, writer: Writer) -> None:
        while not output_processor.done:
            for delta in await output_processor.next_deltas():
                writer.accumulate(delta)
        await self.json(writer.response(output_processor.usage))

    async def _send_stream(self, output_processor: OutputProcessor, writer: Writer) -> None:
        """Send server-sent events.

        The headers wait a moment for the first token, and for as long as memory is short, so that
        an early failure can still be an HTTP status.
        """
        deltas = await output_processor.next_deltas(_HEADERS_AFTER_SECONDS)
        while not deltas and output_processor.waits_for_memory:
            deltas = await output_processor.next_deltas(_HEADERS_AFTER_SECONDS)
        await self._send_headers(_STREAM_HEADERS)
        try:
            await self._write(writer.begin(output_processor.usage))
            while True:
                for delta in deltas:
                    await self._write(writer.stream(delta))
                if output_processor.done:
                    break
                # Tokens may show nothing for a while, as inside a tool call's name.
                looks_alive = deltas and self._quiet_seconds < KEEP_ALIVE_SECONDS
                if not self._unsent and not looks_alive:
                    await self._write(writer.keep_alive())
                await self._flush()
                deltas = await output_processor.next_deltas(
                    KEEP_ALIVE_SECONDS - self._quiet_seconds
                )
            await self._write(writer.end(output_processor.usage))
        except Exception as cause:
            output_processor.cancel()
            error = self._scope["error"] = ApiError.wrap(cause)
            await self._write(writer.fail(error))
        await self._flush(more=False)

    @property
    def _quiet_seconds(self) -> float:
        return time.monotonic() - self._last_write_time

    async def _send_headers(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: Iterable[bytes]) -> None:
        for piece in data:
            self._unsent += piece
            if len(self._unsent) >= PIECE_BYTES:
                await self._flush()

    async def _flush(self, more: bool = True) -> None:
        if self._unsent or not more:
            body = bytes(self._unsent)
            self._unsent = bytearray()
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
            self._last_write_time = time.monotonic()
