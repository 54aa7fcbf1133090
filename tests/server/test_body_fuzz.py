"""No body makes the code between the socket and the engine raise anything but a 400."""

import copy
import json
import random
import tracemalloc

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from server.api.common.bodies import parse
from server.api.common.errors import ApiError
from server.api.common.media import MediaFilter
from server.api.routes import GENERATING
from server.requests.prepared_request import PreparedRequest
from tests.support.bodies import (
    CAPACITY,
    CHAT,
    COMPLETIONS,
    HELLO,
    LIMITS,
    MESSAGES,
    RESPONSES,
    parse_body,
)
from tests.support.chat import FAMILIES, make_processor
from tests.support.sdk_samples import fields, samples

PARAMS = {
    CHAT: ChatParams,
    COMPLETIONS: CompletionCreateParamsBase,
    RESPONSES: ResponseCreateParamsBase,
    MESSAGES: MessageCreateParamsBase,
}
PROMPT_FIELDS = {CHAT: "messages", COMPLETIONS: "prompt", RESPONSES: "input", MESSAGES: "messages"}
ODD_VALUES = [None, True, 0, -1, 2**70, 1e308, "", "\0😀", [], {}, [[]], [None], [1] * 40, {"": {}}]


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return make_processor(tmp_path_factory.mktemp("processor"), FAMILIES["hermes"].template)


def places(value):
    """Yield each container in a value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def bodies(route, seed):
    """Yield bodies of an SDK's own shapes, with a few values and sometimes bytes damaged."""
    rng = random.Random(seed)
    choices = {name: samples(hint) for name, hint in fields(PARAMS[route]).items()}
    prompt = PROMPT_FIELDS[route]
    while True:
        names = [prompt, *rng.sample(sorted(choices), 1), *rng.sample(["tools", "tool_choice"], 1)]
        body = {name: rng.choice(choices.get(name, [None])) for name in names if rng.random() < 0.4}
        body[prompt] = rng.choice(choices[prompt])
        if route != COMPLETIONS:
            lists = [
                value for value in rng.choices(choices[prompt], k=2) if isinstance(value, list)
            ]
            body[prompt] = [entry for value in lists for entry in value] + HELLO * rng.randrange(2)
        body = copy.deepcopy(body)
        for _ in range(rng.randrange(3)):
            container, key = rng.choice(list(places(body)))
            container[key] = damaged(container[key], body, rng)
        data = bytearray(json.dumps(body).encode())
        if rng.random() < 0.1:
            data[rng.randrange(len(data))] = rng.choice(b'{}[]",:\\\xff')
        yield bytes(data)


def damaged(value, body, rng):
    if rng.random() < 0.05:
        for _ in range(rng.choice([3, 90])):
            value = {"type": "namespace", "tools": [value], "content": "x"}
        return value
    container, key = rng.choice(list(places(body)))
    return copy.deepcopy(rng.choice([container[key], rng.choice(ODD_VALUES)]))


def is_served(processor, route, data):
    media = MediaFilter()
    try:
        body = parse(GENERATING[route], media.feed(data) + media.finish(), LIMITS)
        return PreparedRequest.of(body, processor, CAPACITY).bytes > 0
    except ApiError as error:
        assert error.status == 400
        return False


@pytest.mark.parametrize("route", GENERATING)
def test_a_damaged_body_is_served_or_refused(processor, route):
    source = bodies(route, seed=0)
    assert 20 < sum(is_served(processor, route, next(source)) for _ in range(300)) < 280


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": HELLO, "logit_bias": dict.fromkeys(map(str, range(30_000)), "x")}),
        (CHAT, {"messages": HELLO, "stop": [1] * 90_000}),
        (MESSAGES, {"messages": [{"role": "user", "content": [0] * 90_000}]}),
        (COMPLETIONS, {"prompt": [None] * 90_000}),
    ],
    ids=["biases", "stops", "parts", "prompts"],
)
def test_a_body_with_a_fault_in_every_value_stays_small(route, body):
    data = json.dumps(body).encode()
    parse_body(route)  # builds the validators
    tracemalloc.start()
    try:
        with pytest.raises(ApiError):
            parse(GENERATING[route], data, LIMITS)
        assert tracemalloc.get_traced_memory()[1] < 2 * LIMITS.body_bytes
    finally:
        tracemalloc.stop()
