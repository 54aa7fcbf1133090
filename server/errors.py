"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import Response

from launcher.engine.protocol.request import Failure
from server.encoding import json_response

RETRY_SECONDS = 5

_FAILURE_STATUS = {"context_length_exceeded": 400, "memory_pressure": 503, "engine_error": 500}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, failure: Failure) -> "ApiError":
        return cls(_FAILURE_STATUS[failure.code], failure.code, failure.message)

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        response = json_response(self.body, self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = str(RETRY_SECONDS)
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_request", message, param)


def unsupported(what: str, param: str) -> ApiError:
    return ApiError(
        400, "unsupported", f"This server does not support {what}. Leave it out.", param
    )
