"""Parse raw keys and values from a file, the environment or flags into validated layers."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from launcher.errors import Problem, SettingsError, did_you_mean
from launcher.settings.declarations import BUDGET_KEYS, DECLARATIONS
from launcher.settings.near_misses import near_misses
from launcher.settings.table_keys import is_table_key, table_declaration

LayerName = Literal["default", "model", "profile", "config", "env", "cli", "derived"]
PROFILE_VARIABLE = "LAUNCH_PROFILE"


@dataclass(frozen=True)
class Origin:
    """A value, and where it came from."""

    value: Any
    layer: LayerName
    where: str
    shipped: bool = False  # chosen by this project and not by the user, so planning may lower it
    untrusted: bool = False  # from a ./launch.toml that was discovered, not named with --config


Layer = dict[str, Origin]  # the values from one source, by dotted key


def default_layer() -> Layer:
    return {
        key: Origin(declaration.default, "default", "built in", shipped=True)
        for key, declaration in DECLARATIONS.items()
    }


def parse_layer(
    name: LayerName,
    entries: Iterable[tuple[str, object, str]],
    *,
    folder: Path | None = None,
    shipped: bool = False,
) -> Layer:
    """Validate `(key, raw value, where)` entries into a layer, and report all problems at once.

    Relative paths in the values are resolved against `folder`.
    """
    layer: Layer = {}
    problems: list[Problem] = []
    for key, raw, where in entries:
        if key not in DECLARATIONS and not is_table_key(key):
            problems.append(Problem(where, key, f"unknown setting.{_unknown_key_hint(key)}"))
            continue
        try:
            declaration = DECLARATIONS.get(key) or table_declaration(key, where)
            value = declaration.parse(raw, where)
        except SettingsError as error:
            problems += error.problems
            continue
        if value and declaration.option.is_path:
            value = _resolve_path(value, folder)
        layer[declaration.key] = Origin(value, name, where, shipped)
    if "model.name" in layer and any(map(is_table_key, layer)):
        message = "it conflicts with [models]: the two are mutually exclusive. Keep one of them."
        problems.append(Problem(layer["model.name"].where, "model.name", message))
    if all(key in layer for key in BUDGET_KEYS):
        fraction, gib = (layer[key] for key in BUDGET_KEYS)
        where = " and ".join(dict.fromkeys((fraction.where, gib.where)))
        message = (
            f"{fraction.value:g} conflicts with {BUDGET_KEYS[1]} = {gib.value:g}: "
            "the two are mutually exclusive. Keep one of them."
        )
        problems.append(Problem(where, BUDGET_KEYS[0], message))
    if problems:
        raise SettingsError(*problems)
    return layer


def environment_layers(environ: Mapping[str, str]) -> list[Layer]:
    """Return two layers: one from MLX's variables, and above it one from LAUNCH_* variables.

    An empty variable counts as unset, except for a secret: `KEY=$TYPO` must not mean "no key".
    """
    if problems := list(near_misses(environ)):
        raise SettingsError(*problems)
    mlx_entries = []
    launch_entries = []
    for key, declaration in DECLARATIONS.items():
        name = declaration.option.mlx_variable
        if text := environ.get(name):
            is_switch = isinstance(declaration.default, bool)
            mlx_entries.append((key, bool(as_mlx_reads(text)) if is_switch else text, name))
        text = environ.get(declaration.variable)
        if text or (text is not None and declaration.option.secret):
            launch_entries.append((key, text, declaration.variable))
    return [parse_layer("env", mlx_entries), parse_layer("env", launch_entries)]


def as_mlx_reads(text: str) -> int:
    """Parse a variable's value as MLX does, with `atoi`. So `true` is 0."""
    digits = re.match(r"\s*[+-]?\d+", text)
    return int(digits[0]) if digits else 0


def flag_layer(overrides: Mapping[str, object]) -> Layer:
    """Return the layer for command-line flags. Each value's origin is the flag that sets it."""

    def where(key: str, raw: object) -> str:
        if key not in DECLARATIONS:
            return "overrides"
        on_flag, _, off_flag = DECLARATIONS[key].flags[0].partition("/")
        return off_flag if off_flag and raw is False else on_flag

    return parse_layer("cli", ((key, raw, where(key, raw)) for key, raw in overrides.items()))


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """Return a warning for each `LAUNCH_*` variable that is not a setting."""
    known = [PROFILE_VARIABLE, *(declaration.variable for declaration in DECLARATIONS.values())]
    refused = [problem.where for problem in near_misses(environ)]
    return [
        f"{name} is not a setting, and is ignored.{did_you_mean(name, known)}"
        for name in sorted(environ)
        if name.startswith("LAUNCH_") and name not in (*known, *refused)
    ]


def _unknown_key_hint(key: str) -> str:
    """Return a sentence that suggests what the user meant by an unknown key."""
    table, _, name = key.rpartition(".")
    if key == "extends":
        return " Only a profile has it: name the file with --profile."
    if table == "cluster.nodes":
        return " Begin each node with [[cluster.nodes]], in double brackets."
    if any(known.startswith(f"{key}.") for known in DECLARATIONS):
        return f" It is a table: write [{key}], with its keys below."
    for known, declaration in DECLARATIONS.items():
        if known.endswith(f".{name}") or f"--{name.replace('_', '-')}" in declaration.flags:
            return f" Did you mean {known}?"
    return did_you_mean(key, DECLARATIONS) or " `launch explain --all` lists them all."


def _resolve_path(name: str, folder: Path | None) -> str:
    """Make `name` absolute if it is a path, relative to `folder`. Leave a hub id unchanged."""
    path = (folder or Path()) / os.path.expanduser(name)
    is_path = name.startswith(("/", ".", "~")) or os.path.exists(path)
    return os.path.abspath(path) if is_path else name
