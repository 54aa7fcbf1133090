"""The routes."""

from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from server.encoding import json_response
from server.errors import RETRY_SECONDS, ApiError
from server.middleware import CLIENT_LEFT, Record, RequireKey
from server.schemas import ChatBody, CompletionBody
from server.service import Service


def create_app(service: Service) -> Starlette:
    async def chat(request: Request) -> Response:
        return await service.complete(request, ChatBody)

    async def completions(request: Request) -> Response:
        return await service.complete(request, CompletionBody)

    def card() -> dict[str, Any]:
        readback = service.supervisor.readback
        return service.model | ({"max_model_len": readback.room.context} if readback else {})

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": [card()]})

    async def model(request: Request) -> Response:
        if request.path_params["name"] != service.model["id"]:
            raise ApiError(404, "model_not_found", f"This server has only {service.model['id']}.")
        return json_response(card())

    async def plan(_: Request) -> Response:
        return json_response(service.document())

    async def health(_: Request) -> Response:
        response = json_response({"status": service.state})
        if service.state != "ok":
            response.status_code, response.headers["Retry-After"] = 503, str(RETRY_SECONDS)
        return response

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/plan", plan),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    settings = service.plan.settings.server
    middleware = [Middleware(Record, service.metrics)]
    if settings.cors_origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"]}
        middleware.append(Middleware(CORSMiddleware, settings.cors_origins, **everything))  # type: ignore[arg-type]
    if settings.api_key:
        middleware.append(Middleware(RequireKey, settings.api_key))
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _on_error)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, "no_such_route", f"{error.detail}. The API is under /v1."
        )
    if not isinstance(error, ApiError):
        return Response(status_code=CLIENT_LEFT)
    request.scope["error"] = error
    return error.response()
