"""The keys of a `[models.NAME]` table. A layer stores them as `models.NAME.KEY`."""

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
_MACHINE_WIDE_KEYS = (
    *BUDGET_KEYS,
    "memory.host_reserve",
    "media.decode_memory",
    "server.",
    "cluster.",
)
_TABLE_ONLY = (
    replace(DECLARATIONS["model.name"], key="name"),
    Declaration("default", value_types.Switch, False, Option("", "For a request with no model.")),
    Declaration("pinned", value_types.Switch, False, Option("", "Load at start; never unload.")),
    replace(DECLARATIONS["model.idle_timeout"], key="idle_timeout"),
    Declaration("max_memory", value_types.Size, None, Option("", "The most that it may take.")),
    Declaration(
        "aliases", value_types.Texts, (), Option("", "Other names for it, as shell patterns.")
    ),
)

SHORT_KEYS = {"name": "model.name", "idle_timeout": "model.idle_timeout"}
TABLE_ONLY_KEYS = {declaration.key: declaration for declaration in _TABLE_ONLY}
TABLE_KEYS = TABLE_ONLY_KEYS | {
    key: declaration
    for key, declaration in DECLARATIONS.items()
    if not key.startswith(_MACHINE_WIDE_KEYS) and key not in SHORT_KEYS.values()
}


def is_table_key(key: str) -> bool:
    return key.partition(".")[0] == MODELS


def table_key(name: str, key: str = "") -> str:
    """Return the dotted key `models.NAME.KEY`, with the name quoted where TOML requires it."""
    spelled = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name)
    return ".".join(filter(None, (MODELS, spelled, key)))


def split_key(key: str) -> tuple[str, str]:
    """Split `models.NAME.KEY` into NAME and KEY. A part that is missing is ""."""
    match = _KEY.fullmatch(key)
    return (match[1] or match[2] or "", match[3] or "") if match else ("", "")


def table_declaration(key: str, where: str) -> Declaration:
    """Return the declaration for `models.NAME.KEY`, or raise if a table cannot have that key."""
    name, inner_key = split_key(key)
    if not (name and inner_key):
        message = 'give each model a table, such as [models.small], with name = "ID OR FOLDER".'
    elif not re.fullmatch(NAME_PATTERN, name):
        message = "a model's name is up to 128 letters, digits and _.:/@+-. Choose another."
    elif inner_key in TABLE_KEYS:
        return replace(TABLE_KEYS[inner_key], key=table_key(name, inner_key))
    elif inner_key.startswith(_MACHINE_WIDE_KEYS):
        message = f"{inner_key} belongs to the machine. Move it out of [{table_key(name)}]."
    else:
        message = f"unknown setting.{_unknown_key_hint(name, inner_key)}"
    raise SettingsError(Problem(where, key, message))


def _unknown_key_hint(name: str, inner_key: str) -> str:
    """Return a sentence that suggests what the user meant by an unknown key in a table."""
    head, _, last = inner_key.rpartition(".")
    if (
        head
        and last in TABLE_ONLY_KEYS
        and not any(key.startswith(f"{head}.") for key in DECLARATIONS)
    ):
        return f" A name with a dot needs quotes: [{table_key(f'{name}.{head}')}]."
    candidates = [key for key in TABLE_KEYS if key.rpartition(".")[2] == last]
    return f" Did you mean {candidates[0]}?" if candidates else did_you_mean(inner_key, TABLE_KEYS)
