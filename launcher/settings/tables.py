"""Resolve the `[models.NAME]` tables of all layers into one set of settings for each model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from launcher.errors import Problem, SettingsError
from launcher.settings.layers import Layer
from launcher.settings.merge import ResolvedSettings, merge
from launcher.settings.table_keys import (
    SHORT_KEYS,
    TABLE_ONLY_KEYS,
    is_table_key,
    split_key,
    table_key,
)

MAX_MODELS = 12  # planning tries every subset of the models


@dataclass(frozen=True)
class Table:
    """One model of a multi-model server, from its `[models.NAME]` table."""

    name: str
    default: bool
    pinned: bool
    aliases: tuple[str, ...]
    max_memory: int | None  # bounds its share and its loan together
    layer: Layer  # only the settings written in the table
    resolved: ResolvedSettings  # the table's settings merged with all other layers


def table_entries(layers: Sequence[Layer]) -> Layer:
    """Return the winning `models.NAME.KEY` entries of all layers.

    A layer that sets model.name cancels the tables below it. A layer that marks a default model
    replaces the default of lower layers.
    """
    winners: Layer = {}
    for layer in layers[_first_active_layer(layers) :]:
        entries = {key: origin for key, origin in layer.items() if is_table_key(key)}
        if _default_keys(entries):
            for key in _default_keys(winners):
                del winners[key]
        winners |= entries
    return winners


def find_tables(layers: Sequence[Layer]) -> list[Table]:
    """Return each model's table, or an empty list if a single model is served.

    A table's settings take priority just above the layer that holds the table.
    """
    entries = table_entries(layers)
    first_active = _first_active_layer(layers)
    sources = {split_key(key)[0]: origin.where for key, origin in entries.items()}
    _check_tables(entries, sources)
    default = next((split_key(key)[0] for key in _default_keys(entries)), next(iter(sources), ""))

    def table(name: str) -> Table:
        """Merge all layers for one model, with its settings on top of each layer that has any."""
        stack = list(layers[:first_active])
        for layer in layers[first_active:]:
            stack += [layer, _model_layer(layer, name)]
        pinned, idle_timeout, aliases, max_memory = (
            entries.get(table_key(name, key))
            for key in ("pinned", "idle_timeout", "aliases", "max_memory")
        )
        if pinned and pinned.value and idle_timeout and idle_timeout.value:
            message = "a pinned model is never unloaded. Remove this, or `pinned`."
            raise SettingsError(
                Problem(idle_timeout.where, table_key(name, "idle_timeout"), message)
            )
        is_pinned = bool(pinned and pinned.value)
        resolved = merge(stack)
        if is_pinned:
            resolved = resolved.derive("model.idle_timeout", None, "the model is pinned")
        return Table(
            name=name,
            default=name == default,
            pinned=is_pinned,
            aliases=aliases.value if aliases else (),
            max_memory=max_memory.value if max_memory else None,
            layer=_model_layer(entries, name),
            resolved=resolved,
        )

    return list(map(table, sources))


def _first_active_layer(layers: Sequence[Layer]) -> int:
    """Return the index of the first layer above the highest one that sets model.name."""
    return max((index for index, layer in enumerate(layers, 1) if "model.name" in layer), default=0)


def _default_keys(entries: Layer) -> list[str]:
    """Return the `models.NAME.default` keys that are true."""
    return [
        key for key, origin in entries.items() if split_key(key)[1] == "default" and origin.value
    ]


def _model_layer(layer: Layer, name: str) -> Layer:
    """Return the settings in the table `name` of `layer`, under their ordinary keys."""
    entries = {
        split_key(key)[1]: origin for key, origin in layer.items() if split_key(key)[0] == name
    }
    entries = {SHORT_KEYS.get(key, key): origin for key, origin in entries.items()}
    return {key: origin for key, origin in entries.items() if key not in TABLE_ONLY_KEYS}


def _check_tables(entries: Layer, sources: dict[str, str]) -> None:
    """Raise if a table names no model, two share an alias or the default, or there are too many."""
    problems = []
    for name, where in sources.items():
        model = entries.get(table_key(name, "name"))
        if not (model and model.value):
            message = 'it has no model. Add name = "ID OR FOLDER".'
            problems.append(Problem(where, table_key(name), message))
    first_default, *extra_defaults = _default_keys(entries) or [""]
    problems += [
        Problem(entries[key].where, key, f"{first_default} is true as well. Keep one of them.")
        for key in extra_defaults
    ]
    problems += _repeated_aliases(entries)
    if len(sources) > MAX_MODELS:
        message = f"there are {len(sources)}, and one server takes {MAX_MODELS}. Remove some."
        problems.append(Problem([*sources.values()][-1], "models", message))
    if problems:
        raise SettingsError(*problems)


def _repeated_aliases(entries: Layer) -> Iterator[Problem]:
    """Yield a problem for each alias that an earlier table has too."""
    owners: dict[str, str] = {}
    for key, origin in entries.items():
        for alias in origin.value if split_key(key)[1] == "aliases" else ():
            if owners.setdefault(alias, key) != key:
                message = f"{alias!r} is in {owners[alias]} as well. Keep one of them."
                yield Problem(origin.where, key, message)
