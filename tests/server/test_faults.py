import asyncio
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import anthropic
import httpx
import openai
import psutil
import pytest

from server.http.middleware import RecordRequests, SendErrors
from server.service import Service
from tests.support.commands import eventually, serving
from tests.support.plans import plan_for

pytestmark = pytest.mark.e2e


LONG = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
SHORT = {"prompt": "b", "max_tokens": 3, "ignore_eos": True}


@pytest.fixture
def model(tiny, monkeypatch):
    monkeypatch.setenv("LAUNCH_MODEL__LOOKUP_TOKENS", "0")  # or a long answer would soon be over
    return tiny(max_position_embeddings=32768)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def open_request(server, body):
    """A request whose answer nobody reads."""
    request = server.http.build_request("POST", "/v1/completions", json=body)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((request.url.host, request.url.port))
    length = len(request.content)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + request.content)
    return connection


def begin_upload(server, size):
    """A request whose last byte never comes."""
    connection = socket.create_connection((server.http.base_url.host, server.http.base_url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size + 1}\r\n\r\n"
    connection.sendall(head.encode() + b" " * size)
    return connection


def test_a_dead_or_stalled_engine_fails_the_running_and_serves_the_queued(model):
    with (
        serving(model, "--parallel", 1, "--stall-timeout", 2) as server,
        ThreadPoolExecutor() as pool,
    ):
        for restarts, number in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
            running = pool.submit(server.post, **LONG)
            eventually(lambda: server.metric("running_requests") == 1)
            queued = pool.submit(server.post, **SHORT)
            eventually(lambda: server.metric("waiting_requests") == 1)
            server.engine.send_signal(number)
            assert running.result().json()["error"]["code"] == "engine_error"
            assert server.get("/health").json() == {"status": "restarting"}
            assert server.get("/health").status_code == 503
            assert queued.result().json()["usage"]["completion_tokens"] == 3
            assert server.get("/health").status_code == 200
            assert server.metric("engine_restarts_total") == restarts


@pytest.mark.linux
def test_a_restart_beside_a_full_queue_keeps_the_context(tiny):
    def context():
        return server.get("/v1/models").json()["data"][0]["max_model_len"]

    model = tiny(max_position_embeddings=2**20)
    limits = ("--gpu-memory-utilization-gb", 0.7, "--queue-memory", "400M")
    with serving(model, *limits) as server, ExitStack() as uploads:
        before = context()
        for _ in range(25):
            uploads.enter_context(begin_upload(server, 3_500_000))
        eventually(lambda: server.metric("queue_bytes") > 25 * 3_500_000)
        server.engine.kill()
        eventually(lambda: server.log.count("Ready at") == 2 or server.process.poll())
        assert server.process.poll() is None, server.log
        assert context() > 0.95 * before  # activations are measured anew


def test_a_suspended_server_keeps_its_engine(model):
    with serving(model, "--stall-timeout", 1) as server:
        engine = server.engine
        server.process.send_signal(signal.SIGSTOP)
        engine.suspend()
        time.sleep(2.5)
        server.process.send_signal(signal.SIGCONT)
        assert server.get("/health").status_code == 200  # it wakes first, and has heard nothing
        engine.resume()
        assert server.post(**SHORT).status_code == 200
        assert (server.engine, server.metric("engine_restarts_total")) == (engine, 0)


def test_a_lost_temporary_folder_gives_a_json_error(model, tmp_path):
    (folder := tmp_path / "spool").mkdir()
    with serving(model, "--queue-memory", "2M", env={"TMPDIR": str(folder)}) as server:
        large = {**SHORT, "padding": "x" * 2**20}
        assert server.post(**large).status_code == 200
        folder.rmdir()
        refused = server.post(**large)
        assert (refused.status_code, "TMPDIR" in refused.json()["error"]["message"]) == (500, True)
        eventually(lambda: re.search(r" 500 \S+ error=storage_error", server.log))
        assert server.post(**SHORT).status_code == 200


def test_a_fault_of_our_own_is_a_json_error_and_is_logged_as_one(tiny, caplog):
    async def broken(scope, receive, send):
        raise KeyError("a secret")

    app = RecordRequests(SendErrors(broken), Service(plan_for(tiny())).metrics)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://server")
    with caplog.at_level("INFO", "launcher"):
        response = asyncio.run(client.post("/v1/responses"))
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal_error")
    assert "secret" not in response.text
    assert re.search(r"KeyError.* 500 \S+ error=internal_error", caplog.text, re.DOTALL)


def test_repeated_failure_exits_non_zero(model):
    with serving(model) as server:

        def kill_each_engine():
            for child in psutil.Process(server.process.pid).children():
                child.kill()
            return server.process.poll() is not None

        eventually(kill_each_engine)
        assert server.process.returncode == 1
        assert "failures in a row" in server.log


def test_queues_leaving_clients_and_stalled_readers(model):
    with serving(model, "--parallel", 1, "--max-queue", 1, "--prefill-step-size", 16) as server:
        for body in (LONG, {**LONG, "stream": True}, {"prompt": [1] * 32_000, "max_tokens": 1}):
            with open_request(server, body):
                eventually(lambda: server.metric("running_requests") == 1)
            eventually(lambda: server.metric("running_requests") == 0)
        eventually(lambda: server.log.count(" 499 ") == 3)
        assert server.metric("completion_tokens_total") < 10_000

        with open_request(server, LONG):
            eventually(lambda: server.metric("running_requests") == 1)
            with server.stream(**SHORT) as waiting:
                lines = waiting.iter_lines()  # it closes the connection when it is collected
                assert next(lines) == ": keep-alive"
                refused = server.post(**SHORT)
                assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
        eventually(lambda: server.log.count(" 499 ") == 5)
        eventually(lambda: server.metric("running_requests") == 0)

        with open_request(server, {**LONG, "stream": True, "logprobs": 20}):
            eventually(lambda: server.metric("running_requests") == 1)
            assert server.post(**SHORT).status_code == 200
        assert server.metric("inter_token_seconds_count") < 25_000


def test_a_stream_whose_tokens_show_nothing_is_not_silent(model):
    hidden = {"logit_bias": {256: 100}, "max_tokens": 30_000, "stream": True}
    chat = {"messages": [{"role": "user", "content": "a"}], "input": "a", **hidden}
    with serving(model) as server:
        for path, sign, nth in (
            ("/v1/chat/completions", ": keep-alive", 1),
            ("/v1/messages", "event: ping", 1),
            ("/v1/responses", "event: response.in_progress", 2),
        ):
            with server.http.stream("POST", path, json=chat) as response:
                signs = (line for line in response.iter_lines() if line == sign)
                assert len(list(islice(signs, nth))) == nth
            eventually(lambda: server.metric("running_requests") == 0)
        eventually(lambda: server.log.count(" 499 ") == 3)


def test_a_failure_within_a_stream_reaches_each_client(model):
    with serving(model) as server:
        long = {"model": "any", "stream": True, "extra_body": {"ignore_eos": True}}
        hello = [{"role": "user", "content": "a"}]
        chat = server.openai.chat.completions.create(messages=hello, **long)
        response = server.openai.responses.create(input=hello, **long)
        message = server.anthropic.messages.create(messages=hello, max_tokens=30_000, **long)
        eventually(lambda: server.metric("running_requests") == 3)
        server.engine.kill()
        for stream, error in ((chat, openai.APIError), (message, anthropic.APIError)):
            with pytest.raises(error, match="ended with signal 9"):
                list(stream)
        assert "ended with signal 9" in list(response)[-1].response.error.message


def test_sigterm_drains(model):
    with serving(model) as server, ThreadPoolExecutor() as pool:
        running = pool.submit(server.post, **{**LONG, "max_tokens": 1500})
        engine = server.engine
        eventually(lambda: server.metric("running_requests") == 1)
        for process in (server.process, engine):  # as a service manager signals the whole group
            process.terminate()
        eventually(lambda: server.get("/health").status_code == 503)
        assert server.post(**SHORT).status_code == 503
        assert running.result().json()["usage"]["completion_tokens"] == 1500
        assert server.process.wait(30) == 0
        assert has_ended(engine)


def test_an_upload_that_outlasts_the_drain_is_dropped_quietly(model):
    with serving(model, "--drain-timeout", 0.1) as server, begin_upload(server, 2000):
        eventually(lambda: server.metric("queue_bytes"))
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert " 499 " in server.log


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGKILL])
def test_a_second_signal_stops_at_once_and_no_child_lives_on(model, second):
    with serving(model) as server, open_request(server, LONG):
        eventually(lambda: server.metric("running_requests") == 1)
        engine = server.engine
        server.process.terminate()
        eventually(lambda: server.get("/health").status_code == 503)
        server.process.send_signal(second)
        assert server.process.wait(10) != 0
        eventually(lambda: has_ended(engine))
        with pytest.raises(httpx.TransportError):
            server.get("/health")
