"""`launch bench --sampling`."""

import json

import pytest

from launcher.cli import param_types
from tests.support.commands import launch, serving


def test_fields_are_parsed_and_a_wrong_one_is_named():
    assert param_types.sampling("top_p=.95, top_k=20") == {"top_p": 0.95, "top_k": 20}
    for text, cause in [("temp=1", "no sampling field"), ("top_k", "needs a number")]:
        with pytest.raises(ValueError, match=cause):
            param_types.sampling(text)


@pytest.mark.e2e
def test_the_fields_reach_the_server_and_the_result(tiny):
    with serving(tiny()) as server:
        bench = ("bench", "--url", server.url, "--clients", 2, "--repeats", 1, "--json")
        bench += ("--prompt-tokens", 16, "--max-tokens", 4, "--sampling")
        document = json.loads(launch(*bench, "temperature=1,top_k=20,logprobs=5").stdout)
        assert "temperature" in launch(*bench, "temperature=9").stderr
    assert document["details"]["sampling"] == {"temperature": 1, "top_k": 20, "logprobs": 5}
    assert document["runs"][0]["summary"]["tokens"] == 8
