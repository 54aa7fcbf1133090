"""The Starlette application: its routes and middleware."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from launcher.planning.plan import Plan
from launcher.reports.explain import explain, with_measurements, with_readings
from server.api.common.encoding import json_response
from server.api.common.errors import RETRY_SECONDS, ApiError
from server.api.routes import GENERATING, POOLING, QUERYING
from server.api.tokenizer import describe_tokenizer
from server.http.middleware import RecordRequests, RequireKey, SendErrors
from server.http.origins import CheckHostAndOrigin, origin_regex
from server.models.registry import ModelRegistry
from server.models.served_model import ServedModel
from server.requests.response import ResponseSender
from server.service import Service
from server.status import describe


@dataclass
class _Endpoint:
    """An ASGI endpoint whose handler sends the response itself.

    That keeps a request's memory reserved until its last byte has been sent.
    """

    handle: Callable[[Request, ResponseSender], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.handle(Request(scope, receive), ResponseSender(scope, receive, send))


def create_app(service: Service, plan: Plan) -> Starlette:
    """Build the application, with the access checks that the plan's settings ask for."""
    settings = plan.settings.server
    handlers = {
        path: partial(service.generate, body_type) for path, body_type in GENERATING.items()
    }
    handlers |= {path: partial(service.pool, body_type) for path, body_type in POOLING.items()}
    handlers |= {path: partial(service.query, body_type) for path, body_type in QUERYING.items()}
    routes = [
        Route(path, _Endpoint(handler), methods=["POST"]) for path, handler in handlers.items()
    ]
    routes += _get_routes(service, plan)
    middleware = [
        Middleware(RecordRequests, service.metrics),
        Middleware(CheckHostAndOrigin, settings),
    ]
    if settings.cors_origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_origin_regex=origin_regex(settings),
            allow_methods=["*"],
            allow_headers=["*"],
        )
        middleware.append(cors)
    middleware.append(Middleware(SendErrors))
    if settings.api_key:
        middleware.append(Middleware(RequireKey, settings.api_key))

    async def on_wrong_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        hint = _suggest_route(request.scope["path"], routes)
        raise ApiError(error.status_code, "no_such_route", f"{error.detail}. {hint}")

    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={HTTPException: on_wrong_route}
    )


def _get_routes(service: Service, plan: Plan) -> list[Route]:
    """Return the GET routes: the models, the plan, status, health and metrics."""
    created = int(time.time())
    plan_document = explain(plan)

    def card(model: ServedModel) -> dict[str, Any]:
        context = model.context
        owner = {"object": "model", "created": created, "owned_by": "mlx-launcher"}
        lengths = {"max_model_len": context, "context_length": context}
        return {"id": model.name, **owner, **lengths, "state": model.state, "task": model.task}

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(map(card, service.models))})

    async def model(request: Request) -> Response:
        return json_response(card(service.models.find(request.path_params["name"])))

    async def tokenizer_info(request: Request) -> Response:
        service.check_available()
        served_model = service.models.pick(request.query_params.get("model", ""))
        return json_response(describe_tokenizer(served_model.processor))

    async def running_plan(_: Request) -> Response:
        return json_response(_as_running(plan_document, service.models))

    async def status(_: Request) -> Response:
        return json_response(describe(service, plan))

    async def health(_: Request) -> Response:
        missing_rank = service.models.default.engine_client.missing_rank
        response = json_response(
            {"status": service.state} | ({"detail": missing_rank} if missing_rank else {})
        )
        if service.state != "ok":
            response.status_code = 503
            response.headers["Retry-After"] = str(RETRY_SECONDS)
        return response

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/tokenizer_info", tokenizer_info),
        Route("/v1/plan", running_plan),
        Route("/v1/status", status),
        Route("/health", health),
        Route("/metrics", metrics),
    ]


def _as_running(document: dict[str, Any], models: ModelRegistry) -> dict[str, Any]:
    """Return `explain`'s document with the values that the running engines applied or measured."""

    def read_back(model_document: dict[str, Any], model: ServedModel) -> dict[str, Any]:
        if not (engine_info := model.engine_client.engine_info):
            return model_document
        return with_readings(
            model_document,
            engine_info.settings,
            engine_info.environment,
            engine_info.measured,
            engine_info.warnings,
        )

    document = read_back(document, models.default)
    if not (sharing := document["sharing"]):
        return document
    model_documents = document["models"].items()
    return document | {
        "models": {
            name: read_back(model_document, models.find(name))
            for name, model_document in model_documents
        },
        "sharing": sharing | {"ledger": with_measurements(sharing["ledger"], models.measured)},
    }


def _suggest_route(path: str, routes: list[Route]) -> str:
    """Name the route that was probably meant. A base URL often has one /v1 too many or too few."""
    known = {
        route.path: f"{'POST' if 'POST' in (route.methods or ()) else 'GET'} {route.path}"
        for route in routes
        if not route.param_convertors
    }
    by_ending = {known_path.removeprefix("/v1"): route for known_path, route in known.items()}
    if endings := [ending for ending in by_ending if path.endswith(ending)]:
        return f"Did you mean {by_ending[max(endings, key=len)]}?"
    if similar := get_close_matches(path[:80], known, n=1, cutoff=0.8):
        return f"Did you mean {known[similar[0]]}?"
    return f"The routes are {', '.join(known.values())}."
