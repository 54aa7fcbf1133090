"""Reading a body, and working on it off the event loop. Only one is parsed at a time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from launcher.engine.execution.process_setup import trim_heap
from launcher.settings.sizes import KIB
from server.allowance import Charge, Spool
from server.api.errors import ApiError

_TRIM_AFTER_BYTES = 32 * KIB

T = TypeVar("T")


class Intake:
    def __init__(self, max_body_bytes: int, upload_seconds: float) -> None:
        self._max_body_bytes, self._upload_seconds = max_body_bytes, upload_seconds
        self._thread = ThreadPoolExecutor(1, "tokenizer")
        self._turn = asyncio.Lock()

    async def receive(self, request: Request, charge: Charge) -> Spool:
        body = Spool(charge)
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(self._upload_seconds):
                async for chunk in request.stream():
                    self._check_size(body.size + len(chunk))
                    body.write(chunk)
        except TimeoutError:
            message = f"The body took over {self._upload_seconds:g} s (server.upload_timeout)."
            raise ApiError(408, "timeout", message) from None
        return body

    async def digest(self, body: Spool, work: Callable[[bytes], T]) -> T:
        """The next body waits until this one's result is back, where its caller can charge it."""
        try:
            async with self._turn:
                loop = asyncio.get_running_loop()
                result = await loop.run_in_executor(self._thread, _attempt, work, body)
        finally:
            body.close()
            if body.size > _TRIM_AFTER_BYTES:
                self._thread.submit(trim_heap)
        if isinstance(result, ApiError):
            raise result
        return result

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            message = f"The body is over {self._max_body_bytes} bytes (server.max_body)."
            raise ApiError(413, "body_too_large", f"{message} Send less.")


def _attempt(work: Callable[[bytes], T], body: Spool) -> T | ApiError:
    """A refusal comes back without its traceback, whose frames hold the parsed body."""
    try:
        return work(body.read())
    except ApiError as error:
        return ApiError(error.status, error.code, str(error), error.param)
