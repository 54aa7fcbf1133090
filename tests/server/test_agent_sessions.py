"""Tool loops in the shapes that Claude Code and Codex send, with screenshots of a real size."""

import pytest

from tests.support.commands import serving
from tests.support.sdk_samples import PAYLOAD

pytestmark = pytest.mark.e2e


SCREENSHOT = PAYLOAD.rstrip("=") * 2000  # 2.7 MB, so two are over server.max_body
RULES = "Work with care → and say what you saw. " * 50
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def claude_code(steps):
    header = f"x-anthropic-billing-header: cc_version=2.1.0.abc; cch={steps:05x};"
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Look."}]},
        {"role": "system", "content": "# Environment", "output_config": {"effort": "medium"}},
    ]
    for step in range(steps):
        thought = {"type": "thinking", "thinking": "Hmm.", "signature": "unsigned"}
        call = {"type": "tool_use", "id": f"c{step}", "name": "Read", "input": {"path": "a"}}
        image = {"type": "image", "source": {"type": "base64", "data": SCREENSHOT}}
        result = {"type": "tool_result", "tool_use_id": f"c{step}", "content": [image]}
        messages.append({"role": "assistant", "content": [thought, call]})
        messages.append(
            {"role": "user", "content": [result | (CACHED if step == steps - 1 else {})]}
        )
    return {
        "system": [{"type": "text", "text": header}, {"type": "text", "text": RULES, **CACHED}],
        "messages": messages,
        "tools": [
            {"name": "Read", "input_schema": SCHEMA},
            {"name": "Later", "input_schema": SCHEMA, "defer_loading": True},
        ],
        "metadata": {"user_id": f"session {steps}"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "max_tokens": 1,
    }


def codex(steps):
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": RULES}]},
        {"role": "user", "content": [{"type": "input_text", "text": "Look."}]},
    ]
    for step in range(steps):
        image = {"type": "input_image", "image_url": f"data:image/png;base64,{SCREENSHOT}"}
        items += [
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
            {"type": "function_call", "call_id": f"c{step}", "name": "view_image"},
            {"type": "function_call_output", "call_id": f"c{step}", "output": [image]},
        ]
    return {
        "input": items,
        "tools": [
            {"type": "function", "name": "view_image", "parameters": SCHEMA},
            {"type": "custom", "name": "apply_patch", "format": {"type": "text"}},
            {"type": "web_search", "external_web_access": False},
        ],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": str(steps)},
        "max_output_tokens": 1,
    }


def check_loops(server):
    for steps in range(4):
        message = server.post("/v1/messages", **claude_code(steps))
        response = server.post("/v1/responses", **codex(steps))
        assert (message.status_code, response.status_code) == (200, 200)
        if steps:
            usage = message.json()["usage"]
            assert usage["cache_read_input_tokens"] > 9 * usage["input_tokens"]
            usage = response.json()["usage"]
            assert usage["input_tokens_details"]["cached_tokens"] > 0.9 * usage["input_tokens"]


def test_loops_on_a_dense_model(server):
    check_loops(server)


def test_loops_on_a_hybrid_model(tiny):
    with serving(tiny("hybrid")) as server:
        check_loops(server)


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/messages/count_tokens"])
def test_only_media_is_free_of_the_limit_on_a_body(server, route):
    assert server.post(route, **claude_code(2)).status_code == 200
    assert server.post(route, **claude_code(0), padding=SCREENSHOT * 2).status_code == 413
