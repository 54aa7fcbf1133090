"""The errors that a client gets when its request fails."""

import logging
from typing import Any

from launcher.engine.protocol.request import Failure

RETRY_SECONDS = 5

_FAILURE_STATUS = {
    "context_length_exceeded": 400,
    "schema_too_complex": 400,
    "memory_pressure": 503,
    "unavailable": 503,
    "engine_error": 500,
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

log = logging.getLogger("launcher")


class ApiError(Exception):
    """An error response: its HTTP status, its code, and the request field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def of(cls, failure: Failure) -> "ApiError":
        """Convert a failure that the engine reported."""
        return cls(_FAILURE_STATUS[failure.code], failure.code, failure.message)

    @classmethod
    def wrap(cls, error: Exception) -> "ApiError":
        """Convert any exception. One that is not an ApiError is a bug, and is logged in full."""
        if isinstance(error, ApiError):
            return error
        log.error("A request failed in the server", exc_info=error)
        message = f"The server failed on this request ({type(error).__name__}). See its log."
        return cls(500, "internal_error", message)

    @property
    def body(self) -> dict[str, Any]:
        """The error's JSON in OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(self.status, kind)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": str(RETRY_SECONDS)}
        return {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_request", message, param)


def unsupported(what: str, param: str) -> ApiError:
    return ApiError(
        400, "unsupported", f"This server does not support {what}. Leave it out.", param
    )
