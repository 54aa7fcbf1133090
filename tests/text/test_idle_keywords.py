"""A schema is not refused for keywords that constrain nothing."""

import json

from tests.text.test_grammars import allows, ask


def test_they_are_passed_over_and_their_namesakes_are_kept(family):
    processor = family("hermes")
    properties = {
        "enum": {"type": "string", "format": "path"},
        "format": {"const": {"format": "mine"}},
        "record": {"propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}},
        "list": {"type": "array", "uniqueItems": False},
        "day": {"type": "string", "format": "date"},
    }
    prompt = ask(processor, output_schema={"properties": properties}, thinking=False)
    answer = {
        "enum": "a b",
        "format": {"format": "mine"},
        "record": {"a": 1},
        "list": [1, 1],
        "day": "2026-01-31",
    }
    assert allows(processor, prompt, json.dumps(answer))
    for wrong in ({"format": {}}, {"record": {"a": 2}}, {"day": "soon"}):
        assert not allows(processor, prompt, json.dumps(answer | wrong))


def test_descriptions_do_not_count_towards_the_limit_on_size(family):
    schema = {"properties": {"title": {"const": 1, "description": "long " * 60_000}}}
    prompt = ask(family("hermes"), output_schema=schema, thinking=False)
    assert allows(family("hermes"), prompt, '{"title": 1}')
    assert not allows(family("hermes"), prompt, '{"title": 2}')
