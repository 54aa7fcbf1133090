"""The JSON Schema and the settings page. Running this module rewrites both in docs/."""

import json
import sys
from pathlib import Path
from typing import Any

from launcher import atomic
from launcher.settings.declarations import BUDGET_KEYS, DECLARATIONS, Declaration
from launcher.settings.profiles import Header
from launcher.settings.table_keys import MODELS, NAME_PATTERN, TABLE_KEYS
from launcher.settings.tables import MAX_MODELS

TABLE_MARK = "<!-- The rest is written by: python -m launcher.settings.reference docs -->"


def json_schema() -> dict[str, Any]:
    schema = Header.model_json_schema()
    for key, declaration in DECLARATIONS.items():
        section, name = key.split(".")
        table = {"type": "object", "additionalProperties": False, "properties": {}}
        properties = schema["properties"].setdefault(section, table)["properties"]
        properties[name] = properties[name.replace("_", "-")] = _property(declaration)
    schema["properties"]["memory"]["not"] = {
        "required": [key.partition(".")[2] for key in BUDGET_KEYS]
    }
    schema["properties"][MODELS] = _models_property()
    about = {"title": "mlx-launcher profile", "description": "A profile or a config file."}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, **about}


def settings_tables() -> str:
    lines, current = [], None
    for key, each in DECLARATIONS.items():
        section, name = key.split(".")
        if section != current:
            current = section
            lines += [
                "",
                f"## [{section}]",
                "",
                "| Key | Flag | Default | Meaning |",
                "|---|---|---|---|",
            ]
        flags = ", ".join(f"`{flag}`" for flags in each.flags for flag in flags.split("/"))
        only = f" Only on {', '.join(each.option.backends)}." if each.option.backends else ""
        variable = f" Sets `{each.option.mlx_variable}`." if each.option.mlx_variable else ""
        meaning = each.option.help + variable + only
        lines.append(f"| `{name}` | {flags} | {each.default_text or 'unset'} | {meaning} |")
    return "\n".join(lines) + "\n"


def generated_files(docs: Path) -> dict[Path, str]:
    page = docs / "settings.md"
    prose = page.read_text().partition(TABLE_MARK)[0]
    return {
        page: f"{prose}{TABLE_MARK}\n{settings_tables()}",
        docs / "profile.schema.json": json.dumps(json_schema(), indent=2) + "\n",
    }


def _models_property() -> dict[str, Any]:
    """A table's settings refer to those at the top."""
    closed = {"type": "object", "additionalProperties": False}
    keys: dict[str, Any] = {}
    for key, declaration in TABLE_KEYS.items():
        section, _, name = key.rpartition(".")
        own = (
            keys.setdefault(section, closed | {"properties": {}})["properties"] if section else keys
        )
        shared = {"$ref": f"#/properties/{section}/properties/{name}"}
        own[name] = own[name.replace("_", "-")] = shared if section else _property(declaration)
    return {
        "description": "Several models, by the names that clients send. It excludes model.name.",
        "type": "object",
        "maxProperties": MAX_MODELS,
        "propertyNames": {"pattern": f"^{NAME_PATTERN}$"},
        "additionalProperties": closed | {"properties": keys},
    }


def _property(declaration: Declaration) -> dict[str, Any]:
    schema = declaration.adapter.json_schema()
    if declaration.can_be_unset:
        schema = {"anyOf": [schema, {"enum": ["none", "auto"]}]}
    default = {} if declaration.default in (None, ()) else {"default": declaration.default}
    return {"description": declaration.option.help, **schema, **default}


if __name__ == "__main__":
    for path, text in generated_files(Path(sys.argv[1])).items():
        atomic.write_text(path, text)
