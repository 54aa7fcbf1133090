"""Save settings as a profile."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w

from launcher import atomic
from launcher.errors import LaunchError, Problem, SettingsError
from launcher.settings.config import is_config_path
from launcher.settings.declarations import BUDGET_KEYS, DECLARATIONS, SECRETS, Declaration
from launcher.settings.documents import read_document
from launcher.settings.layers import Layer
from launcher.settings.merge import ResolvedSettings, merge
from launcher.settings.profiles import SHIPPED_FOLDER, Header, Profile
from launcher.settings.sizes import GIB, MIB
from launcher.settings.table_keys import MODELS, TABLE_KEYS, is_table_key, split_key
from launcher.settings.tables import table_entries

log = logging.getLogger("launcher")


def user_overrides(resolved: ResolvedSettings, table: Layer | None = None) -> dict[str, Any]:
    """Return the values set by config files, variables, flags and a model's `table`.

    Secrets are left out. A value that planning later replaced is returned as the user gave it.
    """
    overrides = {}
    for key, history in resolved.history.items():
        origin = next((entry for entry in history if entry.layer != "derived"), history[0])
        replaced = key in BUDGET_KEYS and history[0].value is None
        is_from_user = origin.layer in ("config", "env", "cli") or origin is (table or {}).get(key)
        if is_from_user and not replaced:
            overrides[key] = origin.value
    return {key: value for key, value in overrides.items() if not DECLARATIONS[key].option.secret}


def layer_values(layers: Sequence[Layer]) -> dict[str, Any]:
    """Return the values that the user's layers set, including their [models] tables."""
    values = user_overrides(merge(layers))
    if tables := table_entries(layers):
        values.pop("model.name", None)
    return values | {key: origin.value for key, origin in tables.items()}


def check_destination(path: Path, parent: Profile) -> None:
    """Raise if `path` is an ancestor of the new profile, a config file or a shipped profile."""
    target = Path(os.path.realpath(path.expanduser()))
    if any(target == profile.path.resolve() for profile in parent.chain):
        cause = "the new profile extends this file, so it cannot replace it"
    elif is_config_path(path, os.environ):
        cause = "this is read as a config file, which cannot hold a profile"
    elif target.parent == SHIPPED_FOLDER:
        cause = "this folder holds the shipped profiles"
    else:
        return
    raise SettingsError(Problem(str(path), "", f"{cause}. Choose another name."))


def save_profile(path: Path, parent: Profile, header: Header, values: Mapping[str, Any]) -> None:
    """Write a profile. An existing file is backed up, and its permissions and secrets are kept."""
    check_destination(path, parent)
    path = path.expanduser()
    secrets = secrets_in(path)
    values = {**values, **secrets}
    extends = _reference_to(parent, path)
    header_values = header.model_dump(exclude_defaults=True)
    evidence = {"evidence": header_values.pop("evidence")} if "evidence" in header_values else {}
    document: dict[str, Any] = {"format": header.format, "extends": extends, **header_values}
    data = tomli_w.dumps(document | settings_document(values) | evidence).encode()
    _back_up(path, data)
    atomic.write_bytes(path, data)
    for key in secrets:
        log.info("%s keeps the %s that it had.", path, key)


def settings_document(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return values by dotted key as the nested tables of a settings file."""
    document: dict[str, Any] = {}
    for key in filter(values.__contains__, DECLARATIONS):
        section, name = key.split(".")
        document.setdefault(section, {})[name] = _as_toml(DECLARATIONS[key], values[key])
    for key in filter(is_table_key, values):
        model, inner_key = split_key(key)
        table = document.setdefault(MODELS, {}).setdefault(model, {})
        section, _, name = inner_key.rpartition(".")
        table = table.setdefault(section, {}) if section else table
        table[name] = _as_toml(TABLE_KEYS[inner_key], values[key])
    return document


def _reference_to(parent: Profile, path: Path) -> str:
    """Return the value of `extends` by which the profile at `path` finds `parent`."""
    if parent.shipped:
        return parent.name
    if path.is_symlink():
        return str(parent.path.resolve())  # a link and its target may be in different folders
    relative = os.path.relpath(parent.path.resolve(), path.parent.resolve())
    # A path with no suffix needs "./", or it could be read as a shipped profile's name.
    return relative if relative.endswith(".toml") else f"./{relative}"


def secrets_in(path: Path) -> dict[str, Any]:
    """Return the secrets in the file at `path`. Without them, its server would have no key."""
    try:
        document = read_document(path) if os.path.isfile(path) else {}
    except SettingsError:
        return {}  # no server starts from such a file, and the backup keeps its text
    return {secret.key: document[secret.key] for secret in SECRETS if secret.key in document}


def _back_up(path: Path, new_data: bytes) -> None:
    """Copy the file to the first free name of FILE.bak, FILE.bak.1 and so on, with its mode."""
    if not os.path.isfile(path):
        return
    original = path.resolve()  # back up beside the target: a link's folder may be less private
    try:
        old_data = original.read_bytes()
    except OSError as error:
        raise LaunchError(
            f"Cannot back up {path}: {error.strerror}. Choose another path."
        ) from None
    if old_data in (b"", new_data):
        return
    names = (f"{original}.bak.{number}" if number else f"{original}.bak" for number in count())
    backup = Path(next(name for name in names if not os.path.lexists(name)))
    atomic.write_bytes(backup, old_data, permissions_of=original)
    log.info("The file that was there is now %s.", backup)


def _as_toml(declaration: Declaration, value: Any) -> Any:
    """Return the value to write in TOML. A size gets the largest unit that divides it exactly."""
    if value is None:
        return declaration.option.unset_words[0]
    if isinstance(value, dict):
        return json.dumps(value)  # a TOML table could not hold a null
    if value and declaration.expects.metavar == "SIZE":
        spellings = [
            f"{value // unit}{name}"
            for unit, name in ((GIB, "GiB"), (MIB, "MiB"))
            if not value % unit
        ]
        return spellings[0] if spellings else value
    return value
