"""What waiting requests hold stays inside a small budget, as measured from outside."""

import asyncio
import json
import resource
from collections import Counter

import pytest

from launcher.settings.sizes import GIB
from launcher.tuning.monitor import Monitor
from tests.support.commands import eventually, serving
from tests.support.plans import MACHINE

pytestmark = [pytest.mark.linux, pytest.mark.slow]

VOCABULARY = 4200
FIELDS = {f"p{n}": {"type": "string", "enum": ["a", "b"], "x": {"y": []}} for n in range(12)}
# A large schema is held while its request waits, and takes none of the context.
SCHEMA = {"properties": {f"f{n}": {"properties": FIELDS} for n in range(80)}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
HELLO = [{"role": "user", "content": "Hello"}]
BIASES = dict.fromkeys(range(4096), 0.5)
FLOODS = {
    "bodies": (2400, "completions", {"prompt": "a", "padding": "x" * 60_000}),
    "schemas": (256, "chat/completions", {"messages": HELLO, "response_format": FORMAT}),
    "biases": (8, "completions", {"prompt": [1] * 2000, "n": 128, "logit_bias": BIASES}),
    "ids": (4, "completions", {"prompt": [[300] * 4000] * 128}),
    "emoji": (
        4,
        "chat/completions",
        {"messages": [{"role": "user", "content": "😀" + "a" * 4_000_000}]},
    ),
    "objects": (4, "chat/completions", {"messages": HELLO * 100_000}),
}


@pytest.fixture(scope="module")
def small(tiny):
    model = tiny(vocab_size=VOCABULARY)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, hard_limit))  # importing mlx-lm leaves 2,048
    with serving(model, "--gpu-memory-utilization-gb", 0.35, "--parallel", 1) as server:
        assert server.post("/v1/chat/completions", messages=HELLO, max_tokens=2).status_code == 200
        yield server


async def flood(port, clients, route, body):
    """Everyone sends at once, and those who got a place in the queue leave when the rest know."""
    data = json.dumps({**body, "max_tokens": 2000, "ignore_eos": True, "stream": True}).encode()
    head = b"POST /v1/%s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    request = head % (route.encode(), len(data)) + data
    waiting = []

    async def send():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request)
        status = int((await reader.readline()).split()[1])
        waiting.append(writer) if status == 200 else writer.close()
        return status

    try:
        return Counter(
            await asyncio.wait_for(asyncio.gather(*(send() for _ in range(clients))), 120)
        )
    finally:
        for writer in waiting:
            writer.close()


@pytest.mark.parametrize("name", FLOODS)
def test_a_flood_stays_within_its_ledger_lines_and_the_server_recovers(small, name):
    ledger = {line["name"]: line["bytes"] for line in small.get("/v1/plan").json()["ledger"]}
    with Monitor(MACHINE, small.process.pid) as monitor:
        before = monitor.read().footprint_bytes
        statuses = asyncio.run(flood(small.http.base_url.port, *FLOODS[name]))
        peak = monitor.take().footprint_bytes
    assert peak <= 0.35 * GIB
    lines = ["request queue", "request intake", *["grammar checker"] * (name == "schemas")]
    assert peak - before <= sum(ledger[line] for line in lines)
    refusals = {"ids": {413}, "emoji": {400}, "objects": {400}}
    assert statuses.keys() == refusals.get(name, {200, 429})
    eventually(lambda: small.metric("queue_bytes") == 0)
    assert small.get("/health").status_code == 200
    assert small.post(prompt="a", max_tokens=2).status_code == 200
