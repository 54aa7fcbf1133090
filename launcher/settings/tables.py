"""The `[models.NAME]` tables of all layers, as one set of settings for each model."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.errors import Problem, SettingsError
from launcher.settings.layers import Layer
from launcher.settings.merge import ResolvedSettings, merge
from launcher.settings.table_keys import OWN_KEYS, is_table_key, split_key, table_key

MAX_MODELS = 12  # planning looks at every set of them


@dataclass(frozen=True)
class Table:
    name: str
    default: bool
    pinned: bool
    idle_timeout: float | None
    own: Layer  # the settings that it holds itself
    merged: ResolvedSettings  # those among all the others


def table_entries(layers: Sequence[Layer]) -> Layer:
    """The winning `models.NAME.KEY` entries. A layer's model.name ends the tables below it."""
    found: Layer = {}
    for layer in layers[_first_in_force(layers) :]:
        entries = {key: origin for key, origin in layer.items() if is_table_key(key)}
        if _defaults(entries):
            for key in _defaults(found):
                del found[key]
        found |= entries
    return found


def find_tables(layers: Sequence[Layer]) -> list[Table]:
    """Each lies just above the layer that holds it. The list is empty for a single model."""
    entries, first = table_entries(layers), _first_in_force(layers)
    places = {split_key(key)[0]: origin.where for key, origin in entries.items()}
    _check(entries, places)
    default = next((split_key(key)[0] for key in _defaults(entries)), next(iter(places), ""))

    def table(name: str) -> Table:
        stack = list(layers[:first])
        for layer in layers[first:]:
            stack += [layer, _settings(layer, name)]
        pinned, idle = (entries.get(table_key(name, key)) for key in ("pinned", "idle_timeout"))
        if pinned and pinned.value and idle and idle.value:
            message = "a pinned model is never unloaded. Remove this, or `pinned`."
            raise SettingsError(Problem(idle.where, table_key(name, "idle_timeout"), message))
        is_pinned, timeout = bool(pinned and pinned.value), idle.value if idle else None
        own = _settings(entries, name)
        return Table(name, name == default, is_pinned, timeout, own, merge(stack))

    return list(map(table, places))


def _first_in_force(layers: Sequence[Layer]) -> int:
    return max((n for n, layer in enumerate(layers, 1) if "model.name" in layer), default=0)


def _defaults(entries: Layer) -> list[str]:
    return [key for key, each in entries.items() if split_key(key)[1] == "default" and each.value]


def _settings(layer: Layer, name: str) -> Layer:
    own = {split_key(key)[1]: each for key, each in layer.items() if split_key(key)[0] == name}
    if "name" in own:
        own["model.name"] = own["name"]
    return {key: origin for key, origin in own.items() if key not in OWN_KEYS}


def _check(entries: Layer, places: dict[str, str]) -> None:
    problems = [
        Problem(where, table_key(name), 'it has no model. Add name = "ID OR FOLDER".')
        for name, where in places.items()
        if not ((origin := entries.get(table_key(name, "name"))) and origin.value)
    ]
    first, *others = _defaults(entries) or [""]
    problems += [
        Problem(entries[key].where, key, f"{first} is true as well. Keep one of them.")
        for key in others
    ]
    if len(places) > MAX_MODELS:
        message = f"there are {len(places)}, and one server takes {MAX_MODELS}. Remove some."
        problems.append(Problem([*places.values()][-1], "models", message))
    if problems:
        raise SettingsError(*problems)
