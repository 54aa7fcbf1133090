"""Sending an answer, streamed or whole, for as long as its client is there."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server.encoding import event
from server.errors import ApiError
from server.formats import Format
from server.generation import Generation, Step
from server.whole import Whole

KEEP_ALIVE_SECONDS = 3.0
_HEADERS_AFTER_SECONDS = 0.5  # until then, a failure can still be an HTTP status
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    def __init__(self, generation: Generation, form: Format) -> None:
        super().__init__()
        self._generation, self._format = generation, form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        generation = self._generation
        scope["generation"] = generation
        generation.start()
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.create_task(client_leaves())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            generation.cancel()
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        try:
            if generation.job.stream:
                steps = await generation.steps(_HEADERS_AFTER_SECONDS)
                while not steps and generation.held:
                    steps = await generation.steps(_HEADERS_AFTER_SECONDS)
                await self._stream(steps, scope, send)
            else:
                await self._gather(send)
        except ApiError as error:
            scope["error"] = error
            await error.response()(scope, receive, send)

    async def _gather(self, send: Send) -> None:
        with Whole() as whole:
            while not self._generation.done:
                for step in await self._generation.steps():
                    whole.add(self._format.choice(step))
            frame = self._format.closing()
            length = b"%d" % sum(map(len, whole.pieces(frame)))
            headers = [(b"content-type", b"application/json"), (b"content-length", length)]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            for piece in whole.pieces(frame):
                await _write(send, piece)
            await _write(send, "", more=False)

    async def _stream(self, steps: list[Step], scope: Scope, send: Send) -> None:
        generation = self._generation
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                text = "".join(map(event, filter(None, map(self._format.chunk, steps))))
                if generation.done:
                    break
                await _write(send, text if steps else ": keep-alive\n\n")
                steps = await generation.steps(KEEP_ALIVE_SECONDS)
            text += event(self._format.closing()) if generation.job.include_usage else ""
        except ApiError as error:
            generation.cancel()
            scope["error"], text = error, event(error.body)
        await _write(send, text + "data: [DONE]\n\n", more=False)


async def _write(send: Send, text: str, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
