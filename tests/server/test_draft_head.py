"""A server whose model has a draft head inside, as a user meets it."""

import json

import jsonschema
import pytest

from tests.server.test_structured_output import HELLO, SCHEMA
from tests.support import heads
from tests.support.commands import eventually, launch, serving

pytestmark = pytest.mark.e2e


def test_status_and_metrics_show_the_acceptance(tmp_path):
    model = heads.write_target(tmp_path / "model", "qwen")
    inside = heads.put_inside(
        tmp_path / "inside", model, heads.write_head(tmp_path / "head", "qwen")
    )
    with serving(inside, "--lookup-tokens", 0) as server:
        with server.stream(prompt="hello", max_tokens=30, ignore_eos=True) as response:
            response.read()
        (status,) = server.get("/v1/status").json()["models"]
        counts = status["speculation"]
        assert counts["accepted_drafts"] <= counts["drafts"] <= counts["draft_tokens"]
        assert counts["drafts"] > 0
        assert f"launch_drafts_total {counts['drafts']}" in server.get("/metrics").text
        (line,) = (line for line in status["ledger"] if line["name"] == "draft head")
        assert line["used_bytes"] == line["planned_bytes"] > 0
        shown = launch("status", "--port", server.url.rpartition(":")[2]).stdout
        assert f"of {counts['draft_tokens']} draft tokens accepted" in shown


@pytest.mark.slow
def test_a_head_drafts_a_tool_call_beside_another_model_and_after_a_reload(tmp_path):
    model, head = heads.write_agreeing_pair(tmp_path)
    config = tmp_path / "models.toml"
    config.write_text(f"""
        [models.plain]
        name = "{model}"
        [models.drafting]
        name = "{model}"
        model.draft = "{head}"
        idle_timeout = 2
        """)
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    options = {"temperature": 1, "seed": 3, "reasoning_effort": "none", "tool_choice": "required"}

    def call(name):
        reply = server.openai.chat.completions.create(
            model=name, messages=HELLO, tools=tools, parallel_tool_calls=False, **options
        )
        return reply.choices[0].message.tool_calls[0].function.arguments

    def drafting():
        return server.get("/v1/status").json()["models"][1]

    with serving(f"--config={config}", "--lookup-tokens", 0) as server:
        expected = call("plain")
        jsonschema.validate(json.loads(expected), SCHEMA)
        for _ in range(2):
            assert call("drafting") == expected
            assert drafting()["speculation"]["drafts"] > 0
            eventually(lambda: drafting()["state"] == "unloaded", 60)
