import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from server.api.routes import GENERATING, QUERYING

HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def assert_refused(response, status, cause):
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert cause in error["message"] + error["code"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b"[]", "The body"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (rb'{"prompt": "\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        pytest.param(
            b'{"prompt": "a", "x": ' + b"[" * 9000 + b"]" * 9000 + b"}", "recursion", id="deep"
        ),
        pytest.param(b'{"prompt": "a", "x": [' + b"[]," * 10**6 + b"1]}", "brackets", id="wide"),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": []}', "empty"),
        (b'{"prompt": [320]}', "outside the vocabulary"),
        (b'{"prompt": [[-1]]}', "outside the vocabulary"),
        (b'{"prompt": "a", "logit_bias": {"320": 1}}', "outside the vocabulary"),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        (b'{"prompt": "a", "max_tokens": true}', "max_tokens"),
        (b'{"prompt": "a", "adapters": "./tuned"}', "does not support `adapters`"),
        (b'{"prompt": "a", "min_keep": 5}', "does not support `min_keep`"),
        (b'{"prompt": "a", "stop_token_ids": [320]}', "outside the vocabulary"),
        pytest.param(b'{"prompt": [%s]}' % (b"1, " * 99 + b"1 1"), "not valid JSON", id="ids"),
        pytest.param(b'{"prompt": [%s]}' % (b"1, " * 99 + b"-1"), "outside the", id="negative"),
        pytest.param(b'{"prompt": [%s]}' % (b"1, " * 4095 + b"1"), "needs 4097", id="full"),
        pytest.param(b'{"prompt": "%s' % (rb"\"" * 10**6), "not valid JSON", id="open"),
        pytest.param(
            b'{"prompt": "' + b"a" * 3_000_000 + b'"}', "context_length_exceeded", id="long"
        ),
    ],
)
def test_a_malformed_completion(server, data, cause):
    assert_refused(server.http.post("/v1/completions", content=data), 400, cause)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
        ({"messages": IMAGE}, "images"),
        ({"messages": HELLO, "response_format": {"type": "json_schema"}}, "needs a `schema`"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool"),
        ({"messages": HELLO, "add_generation_prompt": False}, "continue_final_message"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}}, "may not set"),
    ],
)
def test_a_chat_that_cannot_be_honoured(server, body, cause):
    assert_refused(server.post("/v1/chat/completions", **body), 400, cause)


def test_large_bodies_and_wrong_routes(server):
    assert_refused(
        server.http.post("/v1/completions", content=b" " * 2**23), 413, "server.max_body"
    )
    chunks = (b" " * 2**20 for _ in range(5))
    assert_refused(server.http.post("/v1/completions", content=chunks), 413, "server.max_body")
    assert_refused(server.get("/v2/%0Aforged"), 404, "Not Found")
    assert_refused(server.get("/v1/completions"), 405, "Method Not Allowed")
    assert "\nforged" not in server.log


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/chat/completions", "Did you mean POST /v1/chat/completions?"),
        ("/v1/v1/messages", "Did you mean POST /v1/messages?"),
        ("/v1/chat/completion", "Did you mean POST /v1/chat/completions?"),
        ("/v1/v2/rerank", "Did you mean POST /v2/rerank?"),
        ("/v1/tokenize", "Did you mean POST /tokenize?"),
        ("/v1/audio/speech", "The routes are POST /v1/chat/completions, "),
    ],
)
def test_a_wrong_path_is_told_the_right_one(server, path, hint):
    response = server.post(path)
    assert (response.status_code, hint in response.json()["error"]["message"]) == (404, True)


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 25),
    st.integers(),
    st.floats(),
    st.floats(0, 1),
    st.text(st.characters(), max_size=5),
    st.sampled_from(
        [
            "user",
            "assistant",
            "tool",
            "text",
            "function",
            "7",
            "tool_use",
            "tool_result",
            "reasoning",
        ]
    ),
)
KEYS = st.sampled_from(
    ["role", "content", "type", "text", "function", "name", "tool_calls", "7", "lead"]
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
ROUTES = GENERATING | QUERYING
LENGTHS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}
VALID = {"prompt": "a", "messages": HELLO, "input": "a", "tokens": [1], "max_tokens": 2}


@settings(max_examples=400)
@given(st.sampled_from(sorted(ROUTES)), st.data())
@pytest.mark.long
def test_no_body_gets_a_5xx_or_hangs(server, route, data):
    names = st.sampled_from(sorted(ROUTES[route].model_fields.keys() - LENGTHS))
    body = VALID | data.draw(st.dictionaries(names, SCALARS | VALUES, max_size=2))
    response = server.http.post(route, content=json.dumps(body), timeout=30)
    assert response.status_code in (200, 400)
    assert ('"error": {' in response.text) == (response.status_code == 400)
    assert server.metric("engine_restarts_total") == 0
