"""Writing settings as a profile."""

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


def user_overrides(merged: ResolvedSettings, table: Layer | None = None) -> dict[str, Any]:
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
    """Refuse a path where a new profile would break this one, or later commands."""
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
    """Write a profile. A file that it replaces is backed up, and passes its mode and keys on."""
    check_destination(path, parent)
    path = path.expanduser()
    secrets = _secrets_in(path)
    values = {**values, **secrets}
    extends = _reference_to(parent, path)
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
    data = tomli_w.dumps(document | evidence).encode()
    _back_up(path, data)
    atomic.write_bytes(path, data)
    for key in secrets:
        log.info("%s keeps the %s that it had.", path, key)


def _reference_to(parent: Profile, path: Path) -> str:
    """Return the value of `extends` by which the profile at `path` finds `parent`."""
    if parent.shipped:
        return parent.name
    if path.is_symlink():
        return str(parent.path.resolve())  # it can be opened from two folders
    relative = os.path.relpath(parent.path.resolve(), path.parent.resolve())
    # Without a suffix, it could be taken for a shipped profile's name.
    return relative if relative.endswith(".toml") else f"./{relative}"


def _secrets_in(path: Path) -> dict[str, Any]:
    """Return the keys in the file at `path`. Without them, its server would start with none."""
    try:
        document = read_document(path) if os.path.isfile(path) else {}
    except SettingsError:
        return {}  # no server starts from such a file, and the backup keeps its text
    return {secret.key: document[secret.key] for secret in SECRETS if secret.key in document}


def _back_up(path: Path, new_data: bytes) -> None:
    """Copy the file to the first free name of FILE.bak, FILE.bak.1 and so on, with its mode."""
    if not os.path.isfile(path):
        return
    original = path.resolve()  # a link's own folder may be open to more readers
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
