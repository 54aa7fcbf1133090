"""What every request passes through: a log line with no prompt, errors as JSON, the key check."""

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
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        if scope["path"] != "/health" and not any(map(self._matches, given)):
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
            raise ApiError(401, "invalid_api_key", message)
        await self._app(scope, receive, send)

    def _matches(self, key: bytes) -> bool:
        # Digests are of one length, so the comparison does not even leak the key's.
        return hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)


@dataclass
class SendErrors:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def note_start(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            return await self.app(scope, receive, note_start)
        except ClientDisconnect:
            return
        except Exception as cause:
            # Without its traceback, so that the request's memory is free while this is sent.
            error = scope["error"] = ApiError.wrap(cause).with_traceback(None)
        if not begun:
            await send_error(error, scope, receive, send)


@dataclass
class Record:
    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in ("/health", "/metrics", "/v1/status"):
            return await self.app(scope, receive, send)
        status, began = CLIENT_LEFT, time.monotonic()

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, note_status)
        finally:
            self._record(scope, status, time.monotonic() - began)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        details, error = "", scope.get("error")
        metrics, model = self.metrics, scope.get("model")
        if generation := scope.pop("generation", None):
            status = status if generation.done or error else CLIENT_LEFT
            usage = generation.usage
            details = f" prompt={usage.prompt} completion={usage.answer} cached={usage.cached}"
            if generation.first_token_seconds:
                details += f" first_token={generation.first_token_seconds:.3f}s"
                metrics.of(model, metrics.prompt_tokens).inc(usage.prompt)
                metrics.of(model, metrics.completion_tokens).inc(usage.answer)
        if error:
            details += f" error={error.code}"
            metrics.of(model, metrics.refusals, error.code).inc()
        if model and model.among_others:
            details += f" model={model.name}"
        metrics.of(model, metrics.requests, str(status)).inc()
        log.info(
            "%s %s %d %.3fs%s", scope["method"], quote(scope["path"][:80]), status, seconds, details
        )
