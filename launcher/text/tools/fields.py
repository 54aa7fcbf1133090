"""Grammar rules for formats that write arguments one by one, with strings left unquoted.

That form cannot express every schema. For the other schemas, the grammar demands a JSON object in
the same place, which the parsers also read.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from launcher.memory.grammars import MAX_GRAMMAR_BYTES
from launcher.text.conversation import Schema, Tool
from launcher.text.grammar.builder import ANY_TEXT, GrammarBuilder
from launcher.text.parsing.reader import escape
from launcher.text.tools.format import NO_PARAMETERS, NOTES, lists_its_keys
from launcher.text.tools.schema_types import SchemaTypes, resolve

_MAX_FIELDS = 64  # `in_any_order` needs one bit for each, and llguidance's parameter has 64
_PLAIN_KEY = r"[\w.$@-]{1,256}"
_OTHER_REFERENCE = r'"\$ref": "(?!#/(\$defs|definitions)/)'


@dataclass(frozen=True)
class Field:
    """One argument of a tool, with the grammar of its value."""

    key: str
    required: bool
    text: str | None  # a pattern for its strings, if it takes any
    value: str | None  # a rule for its other values


def list_fields(builder: GrammarBuilder, tool: Tool) -> list[Field] | None:
    """Return a tool's arguments as fields, or None if only JSON can express its schema."""
    schema = tool.parameters or NO_PARAMETERS
    if not has_plain_keys(schema) or not has_plain_references(schema):
        return None
    schema_types = SchemaTypes(schema)
    fields = []
    for key, value_schema in schema["properties"].items():
        types = schema_types.of(value_schema)
        text = None
        value = None
        if "string" not in types:
            value = json_rule(builder, value_schema, tool)
        elif types <= {"string", "null"} and (
            text := string_pattern(value_schema, schema, tool.strict)
        ):
            value = '"null"' if "null" in types and "nullable" not in value_schema else None
        else:
            return None
        fields.append(Field(key, key in schema.get("required", ()), text, value))
    return fields


def has_plain_keys(schema: Schema) -> bool:
    """Return whether an object's properties can be written one by one, with unquoted keys."""
    if not lists_its_keys(schema) or len(schema["properties"]) > _MAX_FIELDS:
        return False
    return all(
        regex.fullmatch(_PLAIN_KEY, key) and isinstance(value_schema, dict)
        for key, value_schema in schema["properties"].items()
    )


def has_plain_references(schema: Schema) -> bool:
    """Return whether all references are to definitions, and those are small enough to copy.

    `json_rule` gives every property that has a reference a copy of them.
    """
    if regex.search(_OTHER_REFERENCE, json.dumps(schema)):
        return False
    copies = sum(map(_has_reference, schema["properties"].values()))
    return copies * len(json.dumps(_definitions(schema))) <= MAX_GRAMMAR_BYTES // 4


def json_rule(builder: GrammarBuilder, schema: Schema, tool: Tool) -> str:
    """Return the rule for JSON that fits one part of a tool's schema."""
    definitions = _definitions(tool.parameters or NO_PARAMETERS) if _has_reference(schema) else {}
    return builder.json({**schema, **definitions}, tool.strict)


def _has_reference(schema: Schema) -> bool:
    return '"$ref"' in json.dumps(schema)


def _definitions(root: Schema) -> Schema:
    return {key: root[key] for key in ("$defs", "definitions") if key in root}


def in_any_order(
    builder: GrammarBuilder,
    rules_by_key: Mapping[str, str],
    required_keys: Collection[str],
    separator: str = "",
) -> str:
    """Return a rule that has each key's rule at most once, and every required one, in any order.

    It is a parametric rule of llguidance. The parameter has one bit for each key, which is set once
    that key has been written.
    """
    name = builder.next_rule_name()
    required = [f"bit_set({bit})" for bit, key in enumerate(rules_by_key) if key in required_keys]
    all_required = "true"
    for condition in required:
        all_required = condition if all_required == "true" else f"and({all_required}, {condition})"
    choices = [f'"" %if {all_required}' if required else '""']
    for bit, rule in enumerate(rules_by_key.values()):
        step = f"{rule} {name}::set_bit({bit})"
        if separator:
            choices.append(f"{step} %if is_zeros(_)")
            choices.append(f"{separator} {step} %if and(bit_clear({bit}), not(is_zeros(_)))")
        else:
            choices.append(f"{step} %if bit_clear({bit})")
    return builder.add("\n  | ".join(choices), "::_ ") + "::0x0" if rules_by_key else ""


def string_pattern(schema: Any, root: Any, strict: bool, depth: int = 0) -> str | None:
    """Return a regex for the unquoted strings that a schema allows, or None if it needs JSON.

    Only an enum or a constant is enforced. Other constraints are ignored, unless `strict`.
    """
    if not isinstance(schema, dict) or depth > 2:
        return None
    keywords = schema.keys() - NOTES - {"type"}
    if keywords == {"$ref"}:
        return string_pattern(resolve(schema["$ref"], root), root, strict, depth + 1)
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        choices = [choice for choice in schema["anyOf"] if choice != {"type": "null"}]
        return string_pattern(choices[0], root, strict, depth + 1) if len(choices) == 1 else None
    if keywords in ({"enum"}, {"const"}):
        values = schema.get("enum", [schema.get("const")])
        texts = (
            [value for value in values if isinstance(value, str)] if type(values) is list else []
        )
        plain = texts and not any("<" in text for text in texts)
        return f"(?:{'|'.join(map(escape, texts))})" if plain else None
    return None if keywords and strict else ANY_TEXT
