"""Print a plan's settings and MLX variables, each with its source."""

from collections.abc import Iterable
from typing import Any

from rich.text import Text

from launcher.cli.render import print_table
from launcher.settings.declarations import DECLARATIONS

TABLES = {"settings": "Setting", "environment": "MLX variable"}


def common_rows(table: str, models: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return the rows of `table` that are identical for all models."""
    first, *rest = (model[table] for model in models)
    return {key: row for key, row in first.items() if all(rows.get(key) == row for rows in rest)}


def print_settings(tables: dict[str, Any], everything: bool, blank_line_before: bool = True) -> int:
    """Print the tables of settings and MLX variables, and return the number of rows printed."""
    num_shown = 0
    for table, title in TABLES.items():
        rows = [
            (key, _format_value(key, row["value"]), _format_source(key, row))
            for key, row in tables[table].items()
            if everything or _was_chosen(row)
        ]
        if rows:
            if blank_line_before or num_shown:
                print()
            print_table([title, "Value", "Source"], rows)
        num_shown += len(rows)
    return num_shown


def _was_chosen(row: dict[str, Any]) -> bool:
    """Return whether the user or a profile set a value, even if planning then replaced it."""
    origins = (row, *row.get("overrides", ()))
    return any(origin["layer"] not in ("default", "derived") for origin in origins)


def _format_value(key: str, value: object) -> str:
    return DECLARATIONS[key].show(value) if key in DECLARATIONS else str(value)


def _format_source(key: str, row: dict[str, Any]) -> Text:
    """Format where a value came from, and the values that it overrode."""

    def format_origin(entry: dict[str, Any]) -> str:
        return "default" if entry["where"] == "built in" else f"{entry['layer']}: {entry['where']}"

    def format_overridden(entry: dict[str, Any]) -> str:
        other_key = f"{entry['key']} = " if "key" in entry else ""
        return f"{other_key}{_format_value(key, entry['value'])} ({format_origin(entry)})"

    overridden = [
        format_overridden(entry)
        for entry in row.get("overrides", ())
        if entry["value"] is not None
        and (entry["value"], entry["layer"]) != (row["value"], "default")
    ]
    text = Text(format_origin(row), "dim" if row["layer"] == "default" else "")
    return text.append(f"; over {', '.join(overridden)}", "dim") if overridden else text
