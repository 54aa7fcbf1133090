"""What `GET /v1/status` returns. It holds counts and sizes, and nothing that a client wrote."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from launcher.engine.protocol.stats import Progress
from launcher.planning import ledger
from launcher.planning.plan import Plan
from server.models.engine_client import InflightRequest
from server.models.served_model import ServedModel
from server.service import Service

SCHEMA = 1


def describe(service: Service, plan: Plan) -> dict[str, Any]:
    """With several models, `ledger` has the server's own lines. One model's ledger has them all."""
    models = service.models
    shared = {
        ledger.QUEUE: service.queue_bytes,
        ledger.GRAMMAR_CHECKER: service.grammar_checker.resident_bytes,
    }
    own = plan.lineup.ledger if plan.lineup else ()
    return {
        "schema": SCHEMA,
        "state": service.state,
        "budget_bytes": plan.budget.bytes,
        "footprint_bytes": service.footprint_bytes,
        "ledger": _lines(own, models.measured | shared),
        "models": [_model(model, shared) for model in models],
    }


def _model(model: ServedModel, shared: Mapping[str, int]) -> dict[str, Any]:
    supervisor, lines = model.engine_client, model.plan.model.ledger if model.plan.model else ()
    return {
        "name": model.name,
        "state": model.state,
        "failure": model.failure,
        "budget_bytes": model.plan.budget.bytes,
        "footprint_bytes": supervisor.stats.footprint_bytes,
        "context": model.context,
        "ledger": _lines(lines, {**shared, **_in_use(model, lines)}),
        "requests": list(_requests(model)),
    }


def _lines(lines: Iterable[ledger.Line], used: Mapping[str, int]) -> list[dict[str, Any]]:
    """`used_bytes` is null for a line that nothing measures by itself."""
    return [
        {"name": line.name, "planned_bytes": line.bytes, "used_bytes": used.get(line.name)}
        for line in lines
        if not line.uncharged_bytes
    ]


def _in_use(model: ServedModel, lines: Iterable[ledger.Line]) -> dict[str, int]:
    stats, readback = model.engine_client.stats, model.engine_client.engine_info
    if not (model.engine_client.ready and readback):
        return {}
    state = {ledger.CACHE_LINES[kind]: size for kind, size in stats.state_bytes.items()}
    return {
        **{line.name: line.bytes for line in lines if line.name in (ledger.ADAPTER, ledger.DRAFT)},
        **state,
        ledger.OVERHEAD: max(stats.footprint_bytes - stats.active_bytes - stats.cached_bytes, 0),
        ledger.WEIGHTS: readback.measured[ledger.WEIGHTS],
        ledger.ACTIVATIONS: max(stats.reserved_bytes - sum(state.values()), 0),
        ledger.TRANSFERS: stats.transfer_bytes,
        ledger.PROMPT_CACHE: stats.prompt_cache_bytes,
        ledger.PADDING: stats.padding_bytes,
        ledger.BUFFER_CACHE: stats.cached_bytes,
    }


def _requests(model: ServedModel) -> Iterator[dict[str, Any]]:
    """Each choice of an HTTP request is one of them."""
    now, reason = time.monotonic(), _reason_of_the_queue(model)
    for number, ticket in model.engine_client.inflight.items():
        progress = _progress(ticket, model.engine_client.stats.progress.get(number))
        waits_for = None
        if progress.state in ("waiting", "paused"):
            waits_for = progress.waits_for or (reason if ticket.admitted else "model")
        yield {
            "id": number,
            "seconds": round(now - ticket.arrived, 3),
            "prompt_tokens": len(ticket.request.prompt),
            **progress._asdict(),
            "waits_for": waits_for,
        }


def _progress(ticket: InflightRequest, reported: Progress | None) -> Progress:
    """The engine reports after each step, and a request's first may be long."""
    if reported and not (ticket.started and reported.state == "waiting"):
        return reported
    return Progress("reading" if ticket.started else "waiting")


def _reason_of_the_queue(model: ServedModel) -> str:
    """Why a request waits of which the engine has said nothing."""
    supervisor = model.engine_client
    if not supervisor.ready:
        return "model"
    reasons = {each.waits_for for each in supervisor.stats.progress.values()}
    started = sum(ticket.started for ticket in supervisor.inflight.values())
    if "memory" in reasons:
        return "memory"
    return "row" if "row" in reasons or started >= model.plan.settings.batch.parallel else "step"
