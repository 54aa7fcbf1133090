"""`launch fit` with no model: rank a short list of good models for one machine.

shortlist.toml holds each model's sizes, so the ranking needs neither the hub nor MLX. To add a
model, paste the output of `python -m launcher.reports.shortlist MODEL` into that file.
"""

import os
import sys
import tomllib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import tomli_w

from launcher.engine.entrypoints.queries import model_sizer
from launcher.errors import Problem, SettingsError
from launcher.memory import image_layouts
from launcher.memory.model_spec import DraftHeadSpec, KVCacheSpec, ModelSpec
from launcher.memory.vision_spec import VisionSpec
from launcher.planner import Planner
from launcher.reports.fit import SCHEMA, describe_machine, plan_cell
from launcher.settings.layers import parse_layer
from launcher.settings.merge import merge

AGENT_CONTEXT = 32_768  # a coding agent's prompt and tools alone take much of this
GOOD_TOKENS_PER_S = 20
# The stored sizes are for these values, so other values of these settings are set aside.
SIZED_WITH = {
    "model.adapter": "none",
    "model.draft": "none",
    "model.revision": "none",
    "model.dtype": "auto",
    "kv.bits": "none",
    "kv.max_size": "none",
}

_LIST_FILE = Path(__file__).with_suffix(".toml")


def shortlist_report(planner: Planner) -> dict[str, Any]:
    """Plan each listed model on the planner's machine, and return them with the best first."""
    if planner.has_cluster():
        message = "the list is for one machine. Name a model: launch fit MODEL."
        raise SettingsError(Problem(planner.profile.name, "cluster.nodes", message))
    replace(planner, sizer=None).plan()  # raises for settings that no model could run with
    listing = tomllib.loads(_LIST_FILE.read_text("utf-8"))
    models = [_describe(planner, entry) for entry in listing["models"]]
    return {
        "schema": SCHEMA,
        "date": listing["date"].isoformat(),
        "machine": describe_machine(planner),
        "models": sorted(models, key=_rank),
    }


def _describe(planner: Planner, entry: dict[str, Any]) -> dict[str, Any]:
    model_spec = _read_spec(entry["name"], entry["sizes"])
    values = {**SIZED_WITH, "model.name": entry["name"]}
    layer = parse_layer("cli", [(key, value, "launch fit") for key, value in values.items()])
    planner = replace(
        planner.with_layer(layer), sizer=lambda name, dtypes, settings: [model_spec] * len(dtypes)
    )
    cell, _ = plan_cell(planner)
    return {
        "name": entry["name"],
        "about": entry["about"],
        "quantization": model_spec.quantization,
        "weights_bytes": model_spec.weights_bytes,
        **cell,
        "verdict": _verdict(cell),
    }


def _read_spec(name: str, sizes: dict[str, Any]) -> ModelSpec:
    """Return the spec that `format_entry` wrote."""

    def with_caches(table: dict[str, Any]) -> dict[str, Any]:
        return table | {"caches": tuple(KVCacheSpec(**cache) for cache in table.get("caches", ()))}

    values = with_caches(sizes)
    if head := sizes.get("available_head"):
        values["available_head"] = DraftHeadSpec(**with_caches(head))
    if vision := sizes.get("available_vision"):
        geometry = dict(vision["layout"])
        layout = getattr(image_layouts, geometry.pop("class"))(**geometry)
        values["available_vision"] = VisionSpec(**vision | {"layout": layout})
    return ModelSpec(name=name, **values)


def _verdict(cell: dict[str, Any]) -> str:
    if not cell["fits"]:
        return "see below" if cell["problem"] else "does not fit"
    if cell["max_context"] < AGENT_CONTEXT:
        return "short context"
    if not cell["speed"]:
        return "fits"
    return "slow" if cell["speed"]["decode_tokens_per_s"] < GOOD_TOKENS_PER_S else "good"


def _rank(model: dict[str, Any]) -> tuple[int, float]:
    """Return a sort key. Good models keep the list's order, and the rest go by their fault."""
    if model["verdict"] in ("good", "fits"):
        return 0, 0
    if model["verdict"] == "slow":
        return 1, -model["speed"]["decode_tokens_per_s"]
    return (2, -model["max_context"]) if model["fits"] else (3, model["weights_bytes"])


def format_entry(model_spec: ModelSpec) -> str:
    """Return a model's table for shortlist.toml, from its spec as the sizer gave it."""

    def sizes_of(spec: Any) -> dict[str, Any]:
        values = {field: getattr(spec, field.name) for field in fields(spec)}
        return {
            field.name: value
            for field, value in values.items()
            if isinstance(value, int | float | str) and value != field.default
        }

    sizes = sizes_of(model_spec)
    for key in ("name", "revision", "lacks_tokenizer"):
        sizes.pop(key, None)
    sizes["caches"] = list(map(sizes_of, model_spec.caches))
    if head := model_spec.available_head:
        sizes["available_head"] = sizes_of(head) | {"caches": list(map(sizes_of, head.caches))}
    if vision := model_spec.available_vision:
        layout = {"class": type(vision.layout).__name__, **sizes_of(vision.layout)}
        sizes["available_vision"] = sizes_of(vision) | {"layout": layout}
    return tomli_w.dumps({"models": [{"name": model_spec.name, "about": "", "sizes": sizes}]})


if __name__ == "__main__":
    _settings = merge([parse_layer("cli", [("model.name", sys.argv[1], "MODEL")])]).settings
    (_spec,) = model_sizer(os.environ)(str(_settings.model.name), [None], _settings)
    print(format_entry(_spec))
