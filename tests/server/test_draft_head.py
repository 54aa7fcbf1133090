"""A server whose model has a draft head inside, as a user meets it."""

import pytest

from tests.support import heads
from tests.support.commands import launch, serving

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
