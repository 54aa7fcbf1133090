import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.commands import eventually, serving

LONG = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
SHORT = {"prompt": "b", "max_tokens": 3, "ignore_eos": True}


@pytest.fixture
def model(tiny):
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
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + request.content)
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


def test_sigterm_drains(model):
    with serving(model) as server, ThreadPoolExecutor() as pool:
        running, engine = pool.submit(server.post, **{**LONG, "max_tokens": 1500}), server.engine
        eventually(lambda: server.metric("running_requests") == 1)
        for process in (server.process, engine):  # as a service manager signals the whole group
            process.terminate()
        eventually(lambda: server.get("/health").status_code == 503)
        assert server.post(**SHORT).status_code == 503
        assert running.result().json()["usage"]["completion_tokens"] == 1500
        assert server.process.wait(30) == 0
        assert has_ended(engine)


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
