"""`launch list`: report the models on this machine, as the document that --json prints."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from launcher.checkpoint.inventory import StoredModel, stored_models
from launcher.errors import LaunchError, SettingsError
from launcher.instances import users_of
from launcher.planner import Planner
from launcher.settings.layers import flag_layer

SCHEMA = 1
_SIZERS_AT_ONCE = 4  # each is a process that has imported MLX
_ALONE = dict.fromkeys(
    ("model.revision", "model.draft", "model.adapter", "model.chat_template"), "none"
) | {"model.task": "auto"}


def stored_report(planner: Planner) -> dict[str, Any]:
    """Plan each stored model alone on this machine. No request is sent to the hub."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _SIZERS_AT_ONCE)) as pool:
        models = list(pool.map(lambda model: _describe(model, planner), stored_models()))
    return {"schema": SCHEMA, "models": models}


def _describe(model: StoredModel, planner: Planner) -> dict[str, Any]:
    return {
        "name": model.name,
        "path": str(model.folder),
        "size_bytes": model.size_bytes,
        "commit": model.commit,
        "refs": list(model.refs),
        "complete": model.is_complete,
        "used_by": [instance.pid for instance in users_of([model.folder], planner.environ)],
        "precision": None,
        "fits": False,
        "max_context": 0,
        "problem": None,
    } | (_verdict(model, planner) if model.is_complete else {})


def _verdict(model: StoredModel, planner: Planner) -> dict[str, Any]:
    """Return the keys that say whether a model fits, or why it cannot be served at any budget."""
    layer = flag_layer({"model.name": str(model.folder), **_ALONE})
    try:
        plan = planner.with_layer(layer).plan(advice=False)
        model_spec = plan.fit.model_spec
    except LaunchError as error:
        reason = error.problems[0].message if isinstance(error, SettingsError) else str(error)
        return {"problem": reason.replace(str(model.folder), model.name)}
    assert plan.model
    precision = {"precision": model_spec.quantization or model_spec.dtype}
    if problem := plan.model.problem:
        return precision | {"problem": problem.replace(str(model.folder), model.name)}
    if plan.model.shortfall:
        return precision
    return precision | {"fits": True, "max_context": plan.fit.longest_context()}
