"""The keys of a `[models.NAME]` table. In a layer they are `models.NAME.KEY`."""

import json
import re
from dataclasses import replace

from launcher.errors import Problem, SettingsError, did_you_mean
from launcher.settings import value_types
from launcher.settings.declarations import BUDGET_KEYS, DECLARATIONS, Declaration
from launcher.settings.schema import Option

MODELS = "models"
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,127}"

_KEY = re.compile(r'models\.(?:"((?:[^"\\]|\\.)*)"|([^."]+))(?:\.(.+))?', re.DOTALL)
_OF_MACHINE = (*BUDGET_KEYS, "memory.host_reserve", "server.", "cluster.")
_OWN = (
    replace(DECLARATIONS["model.name"], key="name"),
    Declaration("default", value_types.Switch, False, Option("", "For a request with no model.")),
    Declaration("pinned", value_types.Switch, False, Option("", "Load at start; never unload.")),
    Declaration(
        "idle_timeout", value_types.Seconds, None, Option("", "Unload it after so long unused.")
    ),
)

OWN_KEYS = {each.key: each for each in _OWN}
TABLE_KEYS = OWN_KEYS | {
    key: each
    for key, each in DECLARATIONS.items()
    if not key.startswith(_OF_MACHINE) and key != "model.name"
}


def is_table_key(key: str) -> bool:
    return key.partition(".")[0] == MODELS


def table_key(name: str, key: str = "") -> str:
    """As TOML writes it."""
    spelled = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name)
    return ".".join(filter(None, (MODELS, spelled, key)))


def split_key(key: str) -> tuple[str, str]:
    """A model's name, and the key within its table. Either is empty where it is missing."""
    match = _KEY.fullmatch(key)
    return (match[1] or match[2] or "", match[3] or "") if match else ("", "")


def table_declaration(key: str, where: str) -> Declaration:
    name, inner = split_key(key)
    if not (name and inner):
        message = 'give each model a table, such as [models.small], with name = "ID OR FOLDER".'
    elif not re.fullmatch(NAME_PATTERN, name):
        message = "a model's name is up to 128 letters, digits and _.:/@+-. Choose another."
    elif inner in TABLE_KEYS:
        return replace(TABLE_KEYS[inner], key=table_key(name, inner))
    elif inner.startswith(_OF_MACHINE):
        message = f"{inner} belongs to the machine. Move it out of [{table_key(name)}]."
    else:
        message = f"unknown setting.{_hint(name, inner)}"
    raise SettingsError(Problem(where, key, message))


def _hint(name: str, inner: str) -> str:
    head, _, last = inner.rpartition(".")
    if head and last in OWN_KEYS and not any(key.startswith(f"{head}.") for key in DECLARATIONS):
        return f" A name with a dot needs quotes: [{table_key(f'{name}.{head}')}]."
    alike = [key for key in TABLE_KEYS if key.rpartition(".")[2] == last]
    return f" Did you mean {alike[0]}?" if alike else did_you_mean(inner, TABLE_KEYS)
