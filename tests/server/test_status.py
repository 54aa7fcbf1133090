"""`launch status` and its route, on running servers."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from launcher import make_plan
from launcher.settings.sizes import GIB
from tests.support.commands import LAUNCH, environment, eventually, launch, serving

pytestmark = pytest.mark.e2e


LONG = {"max_tokens": 30_000, "ignore_eos": True}


def port_of(server):
    return server.url.rpartition(":")[2]


def models_of(server):
    return {model["name"]: model for model in server.get("/v1/status").json()["models"]}


def requests_of(server):
    return [request for model in models_of(server).values() for request in model["requests"]]


def states_of(server):
    return [(request["state"], request["waits_for"]) for request in requests_of(server)]


@pytest.fixture(scope="module")
def one_row(tiny):
    options = ("--parallel", 1, "--prefill-step-size", 16, "--lookup-tokens", 0)
    with serving(tiny("hybrid", max_position_embeddings=32768), *options) as server:
        yield server


def test_a_prompt_is_seen_while_it_is_read(one_row):
    with one_row.stream(prompt=[7] * 30_000):
        (request,) = eventually(
            lambda: [request for request in requests_of(one_row) if request["read_tokens"]]
        )
        assert (request["state"], request["prompt_tokens"]) == ("reading", 30_000)
        assert request["read_tokens"] % 16 == 0 and request["tokens_per_second"] > 0
        eventually(lambda: requests_of(one_row)[0]["read_tokens"] > request["read_tokens"])
    eventually(lambda: not requests_of(one_row))


def test_requests_and_memory_are_shown_and_no_text(one_row):
    with one_row.stream(prompt="hunter2", n=3, **LONG):
        expected = [("answering", None), ("waiting", "row"), ("waiting", "row")]
        eventually(lambda: states_of(one_row) == expected)
        eventually(lambda: requests_of(one_row)[0]["tokens_per_second"])
        shown = launch("status", "--port", port_of(one_row)).stdout
        text = launch("status", "--json", env={"LAUNCH_SERVER__PORT": port_of(one_row)}).stdout
    assert "hunter" not in shown + text
    assert shown.count("a row (batch.parallel)") == 2 and "answering" in shown
    document = json.loads(text)
    (model,) = document["models"]
    assert 0 < document["footprint_bytes"] == model["footprint_bytes"] < document["budget_bytes"]
    planned = one_row.get("/v1/plan").json()["ledger"]
    lines = [(line["name"], line["planned_bytes"]) for line in model["ledger"]]
    assert lines == [(line["name"], line["bytes"]) for line in planned]
    used = {line["name"]: line["used_bytes"] for line in model["ledger"]}
    page = 256 * 2 * 2 * 32 * 4
    assert used["full KV"] % page == 0 < used["full KV"]
    assert used["recurrent state"] == dict(lines)["recurrent state"]
    assert used["weights"] == pytest.approx(dict(lines)["weights"], rel=0.1)
    assert used["request queue"] > 0
    assert "/v1/status" not in one_row.log


def test_watch_goes_on_until_ctrl_c(one_row):
    command = [*LAUNCH, "status", "--port", port_of(one_row), "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as watcher:
        states = [json.loads(watcher.stdout.readline())["state"] for _ in range(2)]
        watcher.send_signal(signal.SIGINT)
    assert (states, watcher.returncode) == (["ok", "ok"], 0)


def test_with_no_server_it_says_so(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        (tmp_path / "launch.toml").write_text(f"server.port = {unused.getsockname()[1]}")
        done = launch("status", cwd=tmp_path)
        assert f"No server answers at http://127.0.0.1:{unused.getsockname()[1]}" in done.stderr
    assert (done.returncode, done.stdout) == (1, "")


@pytest.mark.linux
def test_a_request_that_waits_for_a_swap_is_shown_and_its_prompt_outlives_the_next(tiny, tmp_path):
    model = tiny(max_position_embeddings=32768)
    tables = "".join(f'[models.{name}]\nname = "{model}"\n' for name in "ab")
    disk = 'prompt_cache = {disk = "1GiB", dir = "kept"}\nmodel.lookup_tokens = 0\n'
    (config := tmp_path / "models.toml").write_text(disk + tables)
    ample = make_plan({"memory.budget_gib": 1}, config=config)
    needed = ample.fit.budget_bytes - ample.fit.spare_bytes(256)
    for_one = ample.budget.bytes - ample.multi_model.shareable_bytes + needed * 3 // 2
    options = (f"--config={config}", "--gpu-memory-utilization-gb", for_one / GIB)
    with serving(*options) as server, ThreadPoolExecutor(1) as client, ExitStack() as first:
        first.enter_context(server.stream(model="a", prompt=[7] * 300, **LONG))
        eventually(lambda: states_of(server) == [("answering", None)])
        second = client.submit(server.post, model="b", prompt=[7] * 300, max_tokens=1)
        eventually(lambda: states_of(server) == [("answering", None), ("waiting", "model")])
        assert [model["state"] for model in models_of(server).values()] == ["ok", "unloaded"]
        shown = launch("status", "--port", port_of(server)).stdout
        assert "b: unloaded" in shown and "its model's turn" in shown and "server process" in shown
        first.close()
        assert second.result().json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 288
        assert [model["state"] for model in models_of(server).values()] == ["unloaded", "ok"]
