"""ASGI middleware: the API key check, errors as JSON, and each request's log line and metrics."""

import hashlib
import hmac
import logging
import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.api.common.encoding import json_response
from server.api.common.errors import ApiError
from server.api.routes import error_body
from server.metrics import Metrics

CLIENT_LEFT = 499

log = logging.getLogger("launcher")


async def send_error(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    """Send the error in its route's protocol, and note it for the request's log line."""
    scope["error"] = error
    response = json_response(error_body(error, scope["path"]), error.status)
    response.headers.update(error.headers)
    await response(scope, receive, send)


class RequireKey:
    """Answers 401 to a request without the API key, on every route but /health."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered_keys = [
            headers.get(b"x-api-key", b""),
            token if scheme.lower() == b"bearer" else b"",
        ]
        if scope["path"] != "/health" and not any(map(self._matches, offered_keys)):
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
            raise ApiError(401, "invalid_api_key", message)
        await self._app(scope, receive, send)

    def _matches(self, key: bytes) -> bool:
        # All digests have the same length, so the comparison does not leak the key's length.
        return hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)


@dataclass
class SendErrors:
    """Turns an exception into a JSON error, unless the response has already started."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response_started = False

        async def note_start(message: Message) -> None:
            nonlocal response_started
            response_started = True
            await send(message)

        try:
            return await self.app(scope, receive, note_start)
        except ClientDisconnect:
            return
        except Exception as cause:
            # Drop the traceback, so that the request's memory is free while the error is sent.
            error = scope["error"] = ApiError.wrap(cause).with_traceback(None)
        if not response_started:
            await send_error(error, scope, receive, send)


@dataclass
class RecordRequests:
    """Logs and counts each request. The log line never holds a prompt or a completion."""

    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in ("/health", "/metrics", "/v1/status"):
            return await self.app(scope, receive, send)
        status = CLIENT_LEFT
        began = time.monotonic()

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, note_status)
        finally:
            self._record(scope, status, time.monotonic() - began)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        details = ""
        error = scope.get("error")
        metrics = self.metrics
        model = scope.get("model")
        if output_processor := scope.pop("output_processor", None):
            status = status if output_processor.done or error else CLIENT_LEFT
            usage = output_processor.usage
            details = f" prompt={usage.prompt} completion={usage.completion} cached={usage.cached}"
            if output_processor.first_token_seconds:
                details += f" first_token={output_processor.first_token_seconds:.3f}s"
                metrics.of(model, metrics.prompt_tokens).inc(usage.prompt)
                metrics.of(model, metrics.completion_tokens).inc(usage.completion)
        if error:
            details += f" error={error.code}"
            metrics.of(model, metrics.refusals, error.code).inc()
        if model and model.is_one_of_several:
            details += f" model={model.name}"
        metrics.of(model, metrics.requests, str(status)).inc()
        log.info(
            "%s %s %d %.3fs%s", scope["method"], quote(scope["path"][:80]), status, seconds, details
        )
