"""Rewriting a tool's schema for a chat template that shows only part of it.

The template is given a copy with a unique tag on every field and value. What the prompt then
lacks is added, as JSON, to the nearest description that the template does show.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from launcher.text.conversation import Tool
from launcher.text.templates.schema_references import SCHEMA_LISTS, SCHEMA_MAPS, inline_references

Path = tuple[str | int, ...]

# Templates write these in their own way, or they tell the model nothing.
_UNTAGGED = {"type", "required", "nullable", "title", "strict", "$schema", "$id", "$comment"}
# Some templates take a field with one of these names for the keyword, and a tag would hide that.
_KEYWORD_NAMES = {*_UNTAGGED, "description", "properties", "items", "enum", "default"}
_TAG = re.compile(r"QZX(\d+)Q")
_KEPT_CHARACTERS = 64  # of a tagged value, since a template may drop a type that grows long


def show_whole_schema(tool: Tool, render: Callable[[Tool], str]) -> Tool:
    """Rewrite a tool so that the prompt from `render` shows every field and description."""
    if not tool.parameters or _annotated(tool, render) == tool:
        return tool
    return _annotated(replace(tool, parameters=inline_references(tool.parameters)), render)


def _annotated(tool: Tool, render: Callable[[Tool], str]) -> Tool:
    """Find what the template leaves out of a tool's schema, and add it to the descriptions."""
    tagger = _Tagger()
    prompt = render(Tool(tool.name, "A tool.", tagger.tag_schema(tool.parameters, ())))
    shown = set(map(int, _TAG.findall(prompt)))
    hidden = {path for number, path in enumerate(tagger.paths) if number not in shown}
    parameters, dropped = _Annotator(hidden).annotate(tool.parameters, ())
    if "description" in dropped and str(dropped["description"]) in tool.description:
        del dropped["description"]
    return replace(tool, description=_with_note(tool.description, dropped), parameters=parameters)


class _Tagger:
    """Puts a numbered tag into each part of a schema, and records the part's path."""

    def __init__(self) -> None:
        self.paths: list[Path] = []  # by the number in the tag

    def tag_schema(self, schema: Any, path: Path) -> Any:
        """Copy a schema with tags. Every part gets a description, to see where one would show."""
        if not isinstance(schema, Mapping):
            return schema
        tagged = {}
        for keyword, value in {"description": "", **schema}.items():
            place = (*path, keyword)
            if keyword in _UNTAGGED or (keyword == "additionalProperties" and not value):
                tagged[keyword] = value
            elif keyword in SCHEMA_MAPS and isinstance(value, Mapping):
                tagged[keyword] = {
                    self._tag_name(name, (*place, name)): self.tag_schema(field, (*place, name))
                    for name, field in value.items()
                }
            elif keyword in SCHEMA_LISTS and isinstance(value, list):
                tagged[keyword] = [
                    self.tag_schema(part, (*place, index)) for index, part in enumerate(value)
                ]
            elif keyword in SCHEMA_LISTS:
                tagged[keyword] = self.tag_schema(value, place)
            else:
                tag = self._new_tag(place)
                text = str(value)[:_KEPT_CHARACTERS] + tag
                tagged[keyword] = [text] if isinstance(value, list) else text
        return tagged

    def _tag_name(self, name: str, path: Path) -> str:
        return name if name in _KEYWORD_NAMES else name + self._new_tag(path)

    def _new_tag(self, path: Path) -> str:
        self.paths.append(path)
        return f"QZX{len(self.paths) - 1}Q"


class _Annotator:
    """Copies the parts of a schema that the template hides into descriptions that it shows."""

    def __init__(self, hidden: set[Path]) -> None:
        self._hidden = hidden
        self._incomplete = {path[:length] for path in hidden for length in range(len(path) + 1)}

    def annotate(self, schema: Any, path: Path) -> tuple[Any, dict[str, Any]]:
        """Return the schema with notes in its descriptions, and the parts that fit in no note."""
        if not isinstance(schema, Mapping) or path not in self._incomplete:
            return schema, {}
        annotated = dict(schema)
        dropped: dict[str, Any] = {}
        for keyword, value in schema.items():
            place = (*path, keyword)
            rest: dict[str, Any] = {}
            if keyword == "properties" and isinstance(value, Mapping):
                annotated[keyword], rest = self._annotate_fields(value, place)
            elif keyword == "items" and isinstance(value, Mapping):
                annotated[keyword], rest = self.annotate(value, place)
            elif place in self._incomplete:
                dropped[keyword] = value
            if rest:
                dropped[keyword] = rest
        if "properties" in dropped and "required" in schema:
            dropped["required"] = schema["required"]
        if dropped and (*path, "description") not in self._hidden:
            annotated["description"] = _with_note(str(schema.get("description") or ""), dropped)
            return annotated, {}
        return annotated, dropped

    def _annotate_fields(
        self, fields: Mapping[str, Any], path: Path
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Annotate each property. Return the properties, and the parts that fit in no note."""
        annotated = dict(fields)
        dropped = {}
        for name, field in fields.items():
            tag_path = (*path, name, "description") if name in _KEYWORD_NAMES else (*path, name)
            if tag_path in self._hidden:
                dropped[name] = field
                continue
            annotated[name], rest = self.annotate(field, (*path, name))
            if rest:
                dropped[name] = rest
        return annotated, dropped


def _with_note(description: str, dropped: Mapping[str, Any]) -> str:
    if not dropped:
        return description
    return f"{description} (JSON Schema: {json.dumps(dropped, ensure_ascii=False)})".lstrip()
