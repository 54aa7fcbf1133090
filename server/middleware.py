"""What every request passes through: the key check, and one log line that holds no prompt."""

import hashlib
import hmac
import logging
import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.errors import ApiError
from server.metrics import Metrics

CLIENT_LEFT = 499

log = logging.getLogger("launcher")


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        # Digests are of one length, so the comparison does not even leak the key's.
        matches = hmac.compare_digest(hashlib.sha256(token.strip()).digest(), self._digest)
        if scope["path"] == "/health" or (matches and scheme.lower() == b"bearer"):
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
        error = scope["error"] = ApiError(401, "invalid_api_key", message)
        await error.response()(scope, receive, send)


@dataclass
class Record:
    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in ("/health", "/metrics"):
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
        if generation := scope.get("generation"):
            status = status if generation.done or error else CLIENT_LEFT
            usage = generation.usage
            details = (
                f" prompt={usage['prompt_tokens']} completion={usage['completion_tokens']}"
                f" cached={usage['prompt_tokens_details']['cached_tokens']}"
            )
            if generation.first_token_seconds:
                details += f" first_token={generation.first_token_seconds:.3f}s"
                self.metrics.prompt_tokens.inc(usage["prompt_tokens"])
                self.metrics.completion_tokens.inc(usage["completion_tokens"])
        if error:
            details += f" error={error.code}"
            self.metrics.refusals.labels(error.code).inc()
        self.metrics.requests.labels(str(status)).inc()
        log.info(
            "%s %s %d %.3fs%s", scope["method"], quote(scope["path"][:80]), status, seconds, details
        )
