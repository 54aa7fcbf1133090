"""The budget, measured from outside the processes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from launcher.settings.sizes import GIB
from launcher.tuning.monitor import Monitor
from tests.support.commands import serving
from tests.support.plans import MACHINE, plan_for

pytestmark = [pytest.mark.linux, pytest.mark.slow]

WIDE = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
CHANGES = {
    "dense": WIDE,
    "sliding": WIDE | {"sliding_window": 256},
    "mla": {"num_hidden_layers": 8, "kv_lora_rank": 2048},
    "hybrid": WIDE | {"num_hidden_layers": 12},
}


@pytest.mark.parametrize("family", CHANGES)
def test_32_requests_that_need_more_than_the_budget_are_all_served_inside_it(tiny, family):
    model = tiny(family, **CHANGES[family])
    monitors = []
    with ExitStack() as stack:

        def watch(process):
            monitors.append(stack.enter_context(Monitor(MACHINE, process.pid)))

        options = ("--gpu-memory-utilization-gb", 0.5, "--parallel", 32)
        server = stack.enter_context(serving(model, *options, on_start=watch))

        def ask(number):
            prompt = [number] * 12 if number else "x" * 3_000_000
            return server.post(prompt=prompt, max_tokens=10, ignore_eos=True).status_code

        assert (
            list(stack.enter_context(ThreadPoolExecutor(33)).map(ask, range(33)))
            == [400] + [200] * 32
        )
        assert 0 < monitors[0].take().footprint_bytes <= 0.5 * GIB
    assert not plan_for(model, {"memory.budget_gib": 0.5}).fit.holds(22, requests=32)


def test_a_large_answer_that_is_not_streamed_waits_on_disk(tiny):
    with (
        serving(tiny(), "--parallel", 32, "--no-prompt-cache") as server,
        Monitor(MACHINE, server.process.pid) as monitor,
    ):
        body = {"messages": [{"role": "user", "content": "a"}], "n": 32, "ignore_eos": True}
        server.post("/v1/chat/completions", **body, max_tokens=2)
        before = monitor.take().footprint_bytes
        answer = server.post(
            "/v1/chat/completions", **body, max_tokens=200, logprobs=True, top_logprobs=20
        )
        assert [len(choice["logprobs"]["content"]) for choice in answer.json()["choices"]] == [
            200
        ] * 32
        assert monitor.take().footprint_bytes - before < 40 * 2**20  # as objects it takes 75 MiB
