"""Writing settings as a profile."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from launcher import atomic
from launcher.errors import Problem, SettingsError
from launcher.settings.declarations import BUDGET_KEYS, DECLARATIONS, Declaration
from launcher.settings.layers import Layer
from launcher.settings.merge import Merged, merge
from launcher.settings.profiles import Header, Profile
from launcher.settings.sizes import GIB, MIB
from launcher.settings.table_keys import MODELS, TABLE_KEYS, is_table_key, split_key
from launcher.settings.tables import table_entries


def user_overrides(merged: Merged, table: Layer | None = None) -> dict[str, Any]:
    """What the config files, the environment, the flags and a model's table set, less secrets."""
    chosen = {}
    for key, history in merged.history.items():
        origin = next((each for each in history if each.layer != "derived"), history[0])
        replaced = key in BUDGET_KEYS and history[0].value is None
        is_users = origin.layer in ("config", "env", "cli") or origin is (table or {}).get(key)
        if is_users and not replaced:
            chosen[key] = origin.value
    return {key: value for key, value in chosen.items() if not DECLARATIONS[key].option.secret}


def layer_values(layers: Sequence[Layer]) -> dict[str, Any]:
    """What the user's layers set, with their [models]."""
    values = user_overrides(merge(layers))
    if tables := table_entries(layers):
        values.pop("model.name", None)
    return values | {key: origin.value for key, origin in tables.items()}


def check_destination(path: Path, parent: Profile) -> None:
    if any(path.expanduser().resolve() == each.path.resolve() for each in parent.chain):
        message = "the new profile extends this file, so it cannot replace it. Choose another name."
        raise SettingsError(Problem(str(path), "", message))


def save_profile(path: Path, parent: Profile, header: Header, values: Mapping[str, Any]) -> None:
    check_destination(path, parent)
    folder = path.expanduser().resolve().parent
    extends = parent.name if parent.shipped else os.path.relpath(parent.path.resolve(), folder)
    if not parent.shipped and not extends.endswith(".toml"):
        extends = f"./{extends}"  # not to be taken for a shipped profile's name
    heading = header.model_dump(exclude_defaults=True)
    evidence = {"evidence": heading.pop("evidence")} if "evidence" in heading else {}
    document: dict[str, Any] = {"format": header.format, "extends": extends, **heading}
    for key in filter(values.__contains__, DECLARATIONS):
        section, name = key.split(".")
        document.setdefault(section, {})[name] = _as_toml(DECLARATIONS[key], values[key])
    for key in filter(is_table_key, values):
        model, inner = split_key(key)
        table = document.setdefault(MODELS, {}).setdefault(model, {})
        section, _, name = inner.rpartition(".")
        table = table.setdefault(section, {}) if section else table
        table[name] = _as_toml(TABLE_KEYS[inner], values[key])
    data, target = tomli_w.dumps(document | evidence).encode(), path.expanduser()
    if (
        os.access(target, os.R_OK)
        and target.is_file()
        and (old := target.read_bytes()) not in (b"", data)
    ):
        atomic.write_bytes(backup := target.with_name(f"{target.name}.bak"), old)
        logging.getLogger("launcher").info("The file that was there is now %s.", backup)
    atomic.write_bytes(target, data)


def _as_toml(declaration: Declaration, value: Any) -> Any:
    if value is None:
        return "none"
    if value and declaration.expects.metavar == "SIZE":
        units = [
            f"{value // unit}{name}"
            for unit, name in ((GIB, "GiB"), (MIB, "MiB"))
            if not value % unit
        ]
        return units[0] if units else value
    return value
