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

_SPECULATION_COUNTS = ("drafts", "accepted_drafts", "draft_tokens", "accepted_tokens")


def describe(service: Service, plan: Plan) -> dict[str, Any]:
    """Return the status document.

    With several models, the top-level `ledger` has the server's own lines. A single model's ledger
    has all the lines.
    """
    models = service.models
    server_usage = {
        ledger.QUEUE: service.queue_bytes,
        ledger.GRAMMAR_CHECKER: service.grammar_checker.resident_bytes,
    }
    server_lines = plan.multi_model.ledger if plan.multi_model else ()
    return {
        "schema": SCHEMA,
        "state": service.state,
        "budget_bytes": plan.budget.bytes,
        "footprint_bytes": service.footprint_bytes,
        "ledger": _describe_ledger(server_lines, models.measured | server_usage),
        "models": [_describe_model(model, server_usage) for model in models],
    }


def _describe_model(model: ServedModel, server_usage: Mapping[str, int]) -> dict[str, Any]:
    engine_client = model.engine_client
    lines = model.plan.model.ledger if model.plan.model else ()
    return {
        "name": model.name,
        "task": model.task,
        "state": model.state,
        "failure": model.failure,
        "budget_bytes": model.plan.budget.bytes,
        "loan_bytes": engine_client.loan_bytes,
        "footprint_bytes": engine_client.stats.footprint_bytes,
        "context": model.context,
        "load_seconds": {
            phase: round(seconds, 3) for phase, seconds in engine_client.load_seconds.items()
        },
        "ledger": _describe_ledger(lines, {**server_usage, **_bytes_in_use(model, lines)}),
        "speculation": {name: engine_client.stats.counts[name] for name in _SPECULATION_COUNTS},
        "requests": list(_describe_requests(model)),
    }


def _describe_ledger(
    lines: Iterable[ledger.Line], used_bytes: Mapping[str, int]
) -> list[dict[str, Any]]:
    """Return each line's planned and used bytes. `used_bytes` is null where nothing measures it."""
    return [
        {"name": line.name, "planned_bytes": line.bytes, "used_bytes": used_bytes.get(line.name)}
        for line in lines
        if not line.uncharged_bytes
    ]


def _bytes_in_use(model: ServedModel, lines: Iterable[ledger.Line]) -> dict[str, int]:
    """Return what the model's engine now uses of each ledger line, by the line's name."""
    stats = model.engine_client.stats
    engine_info = model.engine_client.engine_info
    if not (model.engine_client.ready and engine_info):
        return {}
    state_bytes = {ledger.CACHE_LINES[kind]: size for kind, size in stats.state_bytes.items()}
    return {
        **{
            line.name: line.bytes
            for line in lines
            if line.name in (ledger.ADAPTER, ledger.DRAFT, ledger.DRAFT_HEAD)
        },
        **state_bytes,
        ledger.OVERHEAD: max(stats.footprint_bytes - stats.active_bytes - stats.cached_bytes, 0),
        ledger.WEIGHTS: engine_info.measured[ledger.WEIGHTS],
        ledger.ACTIVATIONS: max(stats.reserved_bytes - sum(state_bytes.values()), 0),
        ledger.TRANSFERS: stats.transfer_bytes,
        ledger.PROMPT_CACHE: stats.prompt_cache_bytes,
        ledger.PADDING: stats.padding_bytes,
        ledger.BUFFER_CACHE: stats.cached_bytes,
    }


def _describe_requests(model: ServedModel) -> Iterator[dict[str, Any]]:
    """Yield the state of each unfinished engine request, which is one choice of an HTTP request."""
    now = time.monotonic()
    default_reason = _default_wait_reason(model)
    for request_id, entry in model.engine_client.inflight.items():
        progress = _progress(entry, model.engine_client.stats.progress.get(request_id))
        waits_for = None
        if progress.state in ("waiting", "paused"):
            waits_for = progress.waits_for or (default_reason if entry.admitted else "model")
        yield {
            "id": request_id,
            "seconds": round(now - entry.arrived, 3),
            "prompt_tokens": len(entry.request.prompt),
            **progress._asdict(),
            "waits_for": waits_for,
        }


def _progress(entry: InflightRequest, reported: Progress | None) -> Progress:
    """Return a request's progress. One that just started has no report until its step ends."""
    if reported and not (entry.started and reported.state == "waiting"):
        return reported
    return Progress("reading" if entry.started else "waiting")


def _default_wait_reason(model: ServedModel) -> str:
    """Return why a queued request waits, for those about which the engine reports nothing."""
    engine_client = model.engine_client
    if not engine_client.ready:
        return "model"
    reasons = {progress.waits_for for progress in engine_client.stats.progress.values()}
    started = sum(entry.started for entry in engine_client.inflight.values())
    if "memory" in reasons:
        return "memory"
    return "row" if "row" in reasons or started >= model.plan.settings.batch.parallel else "step"
