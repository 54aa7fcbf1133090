"""The grammar of arguments that a format writes one by one, with strings left unquoted.

That cannot express every schema. For the rest the model is held to a JSON object in the same place,
which the parsers also read.
"""

import json
from dataclasses import dataclass
from typing import Any

import regex

from launcher.text.conversation import Tool
from launcher.text.reader import escape
from launcher.text.rules import ANY_TEXT, Rules
from launcher.text.tools.format import NO_PARAMETERS, NOTES, lists_its_keys
from launcher.text.tools.signatures import resolve, types_of

_MAX_FIELDS = 64  # the bits of a rule's parameter
_PLAIN_KEY = r"[\w.$@-]{1,256}"
_OTHER_REFERENCE = r'"\$ref": "(?!#/(\$defs|definitions)/)'


@dataclass(frozen=True)
class Field:
    key: str
    required: bool
    text: str | None  # a pattern for its strings, if it takes any
    value: str | None  # a rule for its other values


def list_fields(rules: Rules, tool: Tool) -> list[Field] | None:
    """None if the schema needs JSON."""
    schema = tool.parameters or NO_PARAMETERS
    if not lists_its_keys(schema) or len(schema["properties"]) > _MAX_FIELDS:
        return None
    if regex.search(_OTHER_REFERENCE, json.dumps(schema)):
        return None
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    fields = []
    for key, own in schema["properties"].items():
        if not regex.fullmatch(_PLAIN_KEY, key) or not isinstance(own, dict):
            return None
        types, text, value = types_of(own, schema), None, None
        if "string" not in types:
            needed = definitions if '"$ref"' in json.dumps(own) else {}
            value = rules.json({**own, **needed}, tool.strict)
        elif types <= {"string", "null"} and (text := _strings(own, schema, tool.strict)):
            value = '"null"' if "null" in types and "nullable" not in own else None
        else:
            return None
        fields.append(Field(key, key in schema.get("required", ()), text, value))
    return fields


def in_any_order(rules: Rules, fields: list[Field], written: list[str], separator: str = "") -> str:
    """Each field at most once, and every required one."""
    name = rules.name()
    required = [f"bit_set({bit})" for bit, field in enumerate(fields) if field.required]
    done = "true"
    for condition in required:
        done = condition if done == "true" else f"and({done}, {condition})"
    choices = [f'"" %if {done}' if required else '""']
    for bit, rule in enumerate(written):
        step = f"{rule} {name}::set_bit({bit})"
        if separator:
            choices.append(f"{step} %if is_zeros(_)")
            choices.append(f"{separator} {step} %if and(bit_clear({bit}), not(is_zeros(_)))")
        else:
            choices.append(f"{step} %if bit_clear({bit})")
    return rules.add("\n  | ".join(choices), "::_ ") + "::0x0" if fields else ""


def _strings(schema: Any, root: Any, strict: bool, depth: int = 0) -> str | None:
    """A pattern for the strings that a schema allows, if it takes any string or lists them."""
    if not isinstance(schema, dict) or depth > 2:
        return None
    keywords = schema.keys() - NOTES - {"type"}
    if keywords == {"$ref"}:
        return _strings(resolve(schema["$ref"], root), root, strict, depth + 1)
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        choices = [choice for choice in schema["anyOf"] if choice != {"type": "null"}]
        return _strings(choices[0], root, strict, depth + 1) if len(choices) == 1 else None
    if keywords in ({"enum"}, {"const"}):
        values = schema.get("enum", [schema.get("const")])
        texts = [each for each in values if isinstance(each, str)] if type(values) is list else []
        plain = texts and not any("<" in text for text in texts)
        return f"(?:{'|'.join(map(escape, texts))})" if plain else None
    return None if keywords and strict else ANY_TEXT
