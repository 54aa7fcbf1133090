"""Receiving a request's body, and parsing and tokenizing it off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from launcher.ipc.heap import trim_heap
from launcher.planning.memory_estimate import small_body_bytes
from launcher.settings.sizes import KIB
from server.api.common.errors import ApiError
from server.api.common.media import without_media
from server.api.routes import media_bytes
from server.http.payloads import PayloadFile
from server.http.request_memory import Reservation, Spool

_TRIM_AFTER_BYTES = 32 * KIB

T = TypeVar("T")


class _Lane:
    """A thread that works on one body at a time."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "tokenizer")
        self.turn = asyncio.Lock()


class InputProcessor:
    """Receives bodies within the limits on size and time, and processes them on two threads.

    Small bodies have a thread of their own, since a large one can take seconds to tokenize.
    """

    def __init__(self, max_body_bytes: int, upload_seconds: float) -> None:
        self._max_body_bytes = max_body_bytes
        self._upload_seconds = upload_seconds
        self._small_lane = _Lane()
        self._large_lane = _Lane()

    async def receive(
        self, request: Request, reservation: Reservation, payloads: PayloadFile | None
    ) -> Spool:
        """Read the body into memory or a temporary file, and its encoded media into `payloads`."""
        body = Spool(reservation)
        declared_bytes = int(request.headers.get("content-length", 0))
        self._check_size(declared_bytes - media_bytes(request.scope["path"]))
        try:
            async with asyncio.timeout(self._upload_seconds):
                async for chunk in without_media(request.stream(), payloads):
                    self._check_size(body.size + len(chunk))
                    body.write(chunk)
        except TimeoutError:
            message = f"The body took over {self._upload_seconds:g} s (server.upload_timeout)."
            raise ApiError(408, "timeout", message) from None
        return body

    async def run(self, body: Spool, work: Callable[[bytes], T]) -> T:
        """Call `work` with the body's bytes on a thread.

        The next body waits until this result is back on the event loop, where the caller charges
        its memory.
        """
        is_small = body.size <= small_body_bytes(self._max_body_bytes)
        lane = self._small_lane if is_small else self._large_lane
        try:
            async with lane.turn:
                loop = asyncio.get_running_loop()
                result = await loop.run_in_executor(lane.thread, _attempt, work, body)
        finally:
            if body.size > _TRIM_AFTER_BYTES:
                lane.thread.submit(trim_heap)
        if isinstance(result, ApiError):
            raise result
        return result

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            message = f"The body is over {self._max_body_bytes} bytes (server.max_body)."
            raise ApiError(413, "body_too_large", f"{message} Send less.")


def _attempt(work: Callable[[bytes], T], body: Spool) -> T | ApiError:
    """Call `work`. A refusal is returned without its traceback, which holds the parsed body."""
    try:
        return work(body.read())
    except ApiError as error:
        return ApiError(error.status, error.code, str(error), error.param)
