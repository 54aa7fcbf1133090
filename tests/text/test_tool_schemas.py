"""Every field and description of a tool's schema reaches the model, whatever the template shows."""

import json
import random
from itertools import count
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from launcher.text.conversation import Conversation, Message, Tool
from tests.support.chat import FAMILIES, make_processor

_FIELDS = (
    "{% for name, field in (tool.function.parameters.properties or {}).items() FILTER recursive %}"
    "{{ name }}:{{ field.type }}DETAILS;{% endfor %}"
)
_DESCRIPTION = "({{ field.description }})"
_NESTED = "{{ loop(field.properties.items()) if field.properties else '' }}"


def declaring(details, condition=""):
    fields = _FIELDS.replace("DETAILS", details).replace("FILTER", condition)
    listed = "{% for tool in tools %}{{ tool.function.description }}" + fields + "{% endfor %}"
    return FAMILIES["hermes"].template.replace("{{ tools | tojson }}", listed)


TEMPLATES = {
    "whole": FAMILIES["hermes"].template,
    "nested fields": declaring(_DESCRIPTION + _NESTED),
    "top fields": declaring(_DESCRIPTION),
    "nested names": declaring(f"{{% if loop.depth == 1 %}}{_DESCRIPTION}{{% endif %}}{_NESTED}"),
    "skips keywords": declaring(_DESCRIPTION + _NESTED, "if name not in ['type', 'description']"),
    "no fields": declaring("", "if false"),
}


class Address(BaseModel):
    """A postal address."""

    street_line: str = Field(description="Street and number.")
    address_kind: Literal["at_home", "at_work"] = "at_home"


class Person(BaseModel):
    """Someone to file."""

    type: str = Field(description="The sort of person.")
    main_address: Address = Field(description="Where letters go.")
    other_address: Address | None = None
    dependants: list["Person"] = Field([], description="People in their care.")
    shoe_size: int = Field(4242, le=9191)


PERSON_FACTS = [
    *("A postal address.", "street_line", "Street and number.", "address_kind", "at_work"),
    *("Someone to file.", "The sort of person.", "main_address", "Where letters go."),
    *("other_address", "dependants", "People in their care.", "shoe_size", "4242", "9191"),
]


def random_schema(seed):
    """Return a schema, and the unique words that its names, descriptions and values are."""
    rng = random.Random(seed)
    numbers = count()
    facts = []
    definitions = {}

    def fact():
        facts.append(f"fact{next(numbers)}x")
        return facts[-1]

    def an_object(depth):
        fields = {fact(): any_schema(depth + 1) for _ in range(rng.randint(1, 3))}
        return {"type": "object", "properties": fields, "required": list(fields)[:1]}

    def reference(depth):
        if not definitions or rng.random() < 0.6:
            name = f"Part{len(definitions)}"
            definitions[name] = {}  # so that what is inside may refer to it
            definitions[name] = {**an_object(depth), "description": fact()}
        else:
            name = rng.choice(list(definitions))
        return {"$ref": f"#/$defs/{name}"}

    def any_schema(depth):
        leaves = [
            lambda: {"type": "string", "enum": [fact(), fact()]},
            lambda: {"type": ["string", "null"], "default": fact()},
            lambda: {"const": fact()},
            lambda: {"type": "integer"},
        ]
        branches = [
            lambda: an_object(depth),
            lambda: reference(depth),
            lambda: {"allOf": [reference(depth)]},
            lambda: {"type": "array", "items": any_schema(depth + 1)},
            lambda: {"type": "array", "prefixItems": [any_schema(depth + 1)]},
            lambda: {"type": "object", "additionalProperties": any_schema(depth + 1)},
            lambda: {"anyOf": [any_schema(depth + 1), {"type": "null"}]},
            lambda: {rng.choice(["anyOf", "oneOf"]): [any_schema(depth + 1), an_object(depth)]},
        ]
        schema = rng.choice(leaves + branches * (depth < 4))()
        return {**schema, "description": fact()} if rng.random() < 0.6 else schema

    root = rng.choice([an_object, an_object, reference])(0)
    return {**root, "$defs": definitions}, facts


def prompt_text(processor, schema):
    conversation = Conversation([Message("user", "hi")], [Tool("f", "Files it.", schema)])
    return processor.decode(processor.encode_chat(conversation, 10**6).tokens)


def check_schemas_reach_the_prompt(processor, seeds):
    for schema, facts in [(Person.model_json_schema(), PERSON_FACTS), *map(random_schema, seeds)]:
        sent = json.dumps(schema)
        text = prompt_text(processor, schema)
        assert [fact for fact in facts if fact not in text] == []
        assert json.dumps(schema) == sent


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_field_and_description_reaches_the_prompt(tmp_path, name):
    check_schemas_reach_the_prompt(make_processor(tmp_path, TEMPLATES[name]), range(25))


def test_a_schema_that_the_template_shows_is_left_as_it_is(family, tmp_path):
    schema = Person.model_json_schema()
    assert json.dumps(schema) in prompt_text(family("hermes"), schema)
    simple = {"type": "object", "properties": {"a": {"type": "string", "description": "Any."}}}
    processor = make_processor(tmp_path, TEMPLATES["nested fields"])
    assert "[tools]Files it.a:string(Any.);<|turn|>" in prompt_text(processor, simple)


def test_a_referenced_model_is_shown_in_the_templates_own_form(tmp_path):
    class Order(BaseModel):
        ship_to: Address | None

    text = prompt_text(
        make_processor(tmp_path, TEMPLATES["nested fields"]), Order.model_json_schema()
    )
    assert "ship_to:object(A postal address.)street_line:string(Street and number.);" in text
    assert "$defs" not in text


@pytest.mark.parametrize(("levels", "fan_out"), [(40, 2), (1000, 1), (3, 50)])
def test_references_that_multiply_do_not_multiply_the_prompt(tmp_path, levels, fan_out):
    definitions = {
        f"L{level}": {
            "type": "object",
            "properties": {f"p{n}": {"$ref": f"#/$defs/L{level + 1}"} for n in range(fan_out)},
        }
        for level in range(levels)
    }
    definitions[f"L{levels}"] = {"type": "string", "description": "The innermost."}
    schema = {"properties": {"top": {"$ref": "#/$defs/L0"}}, "$defs": definitions}
    text = prompt_text(make_processor(tmp_path, TEMPLATES["nested fields"]), schema)
    assert "The innermost." in text
    assert len(text) < 2 * len(json.dumps(schema))


@pytest.mark.parametrize(
    "field",
    [True, None, [1], {"$ref": 7}, {"$ref": "#/nowhere"}, {"anyOf": 3}, {"description": {"a": 1}}],
)
def test_a_malformed_schema_is_still_served(tmp_path, field):
    schema = {"properties": {"odd_one": field, "b": {"default": "kept"}}}
    text = prompt_text(make_processor(tmp_path, TEMPLATES["nested fields"]), schema)
    assert "odd_one" in text and "kept" in text
