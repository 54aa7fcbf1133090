"""Generate the JSON Schema and the settings page. Running this module rewrites both in docs/."""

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
    """Return the JSON Schema of profiles and config files. Keys may be spelled with `_` or `-`."""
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
    """Return the settings reference as Markdown, with one table for each section."""
    lines = []
    current_section = None
    for key, declaration in DECLARATIONS.items():
        section, name = key.split(".")
        if section != current_section:
            current_section = section
            lines += [
                "",
                f"## [{section}]",
                "",
                "| Key | Flag | Default | Meaning |",
                "|---|---|---|---|",
            ]
        flags = ", ".join(f"`{flag}`" for flags in declaration.flags for flag in flags.split("/"))
        backend_note = (
            f" Only on {', '.join(declaration.option.backends)}."
            if declaration.option.backends
            else ""
        )
        variable_note = (
            f" Sets `{declaration.option.mlx_variable}`." if declaration.option.mlx_variable else ""
        )
        meaning = declaration.option.help + variable_note + backend_note
        lines.append(f"| `{name}` | {flags} | {declaration.default_text or 'unset'} | {meaning} |")
    return "\n".join(lines) + "\n"


def generated_files(docs: Path) -> dict[Path, str]:
    """Return the text of each generated file. The page's prose above TABLE_MARK is kept."""
    page = docs / "settings.md"
    prose = page.read_text().partition(TABLE_MARK)[0]
    return {
        page: f"{prose}{TABLE_MARK}\n{settings_tables()}",
        docs / "profile.schema.json": json.dumps(json_schema(), indent=2) + "\n",
    }


def _models_property() -> dict[str, Any]:
    """Return the schema of [models]. A model's settings are `$ref`s to the top-level ones."""
    closed = {"type": "object", "additionalProperties": False}
    keys: dict[str, Any] = {}
    for key, declaration in TABLE_KEYS.items():
        section, _, name = key.rpartition(".")
        properties = (
            keys.setdefault(section, closed | {"properties": {}})["properties"] if section else keys
        )
        reference = {"$ref": f"#/properties/{section}/properties/{name}"}
        properties[name] = properties[name.replace("_", "-")] = (
            reference if section else _property(declaration)
        )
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
        schema = {"anyOf": [schema, {"enum": list(declaration.option.unset_words)}]}
    default = {} if declaration.default in (None, ()) else {"default": declaration.default}
    return {"description": declaration.option.help, **schema, **default}


if __name__ == "__main__":
    for path, text in generated_files(Path(sys.argv[1])).items():
        atomic.write_text(path, text)
