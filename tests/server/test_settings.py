"""The effect of each `server.*` setting, and the limits on a connection."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.server.test_grammar_checker import ask, optional
from tests.support.commands import eventually, launch, serving

pytestmark = pytest.mark.e2e


SHORT = {"prompt": "a", "max_tokens": 1}
HOST = "127.0.0.2" if sys.platform == "linux" else "127.0.0.1"  # macOS has one loopback address
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def strict(tiny):
    """The key, the origins and the stall timeout are observed in test_access and test_faults."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    limits = ("--max-body-size", 100_000, "--upload-timeout", 1, "--queue-memory", "1M")
    limits += ("--grammar-memory", "4MiB")
    with serving(tiny(), "--host", HOST, "--port", port, *limits) as server:
        assert server.url == f"http://{HOST}:{port}"
        yield server


def connect(server):
    return socket.create_connection(
        (server.http.base_url.host, server.http.base_url.port), timeout=60
    )


def test_allow_unauthenticated(tiny):
    host = ("--host", "127.1")  # the guard does not know this spelling, and it stays on loopback
    assert launch("--model", tiny(), *host).returncode == 2
    with serving(tiny(), *host, "--allow-unauthenticated") as server:
        assert server.get("/v1/models").status_code == 200


@pytest.mark.parametrize(("size", "status"), [(100_000, 200), (100_001, 413)])
def test_max_body(strict, size, status):
    body = json.dumps(SHORT).ljust(size)
    assert strict.http.post("/v1/completions", content=body).status_code == status


def test_upload_timeout(strict):
    with connect(strict) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"
    eventually(lambda: "error=timeout" in strict.log)


def test_a_client_that_never_reads_loses_its_place(strict):
    body = {"prompt": "a", "n": 8, "max_tokens": 4000, "logprobs": 20, "ignore_eos": True}
    data = json.dumps(body | {"stream": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(data)
    with connect(strict) as connection:
        connection.sendall(head + data)
        eventually(lambda: strict.metric("queue_bytes"))
        eventually(lambda: strict.metric("queue_bytes") == 0)


def test_queue_memory_bounds_a_request(strict):
    refused = strict.post(**SHORT, n=128)
    assert (refused.status_code, "server.queue_memory" in refused.text) == (413, True)
    assert strict.post(**SHORT, n=32).status_code == 200
    eventually(lambda: strict.metric("queue_bytes") == 0)


def test_grammar_memory_bounds_a_schema(strict):
    refused = ask(strict, optional(1000))
    assert refused.status_code == 400
    assert "4.0 MiB of memory (server.grammar_memory)" in refused.text


def test_answers_that_wait_on_disk_equal_their_streams(strict):
    body = {"prompt": "a", "n": 8, "max_tokens": 100, "logprobs": 20, "ignore_eos": True}
    whole = strict.post(**body)
    assert len(whole.content) > 2**18  # half of what requests may hold
    lines = strict.post(**body, stream=True).text.splitlines()
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    for choice in whole.json()["choices"]:
        choice_chunks = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in choice_chunks) == choice["text"]
        assert [chunk["logprobs"]["tokens"][0] for chunk in choice_chunks] == choice["logprobs"][
            "tokens"
        ]


def test_silent_connections_give_way(strict):
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(strict)) for _ in range(9)]  # there are 8 places
        newcomer = stack.enter_context(connect(strict))
        newcomer.sendall(HEALTH)
        assert newcomer.recv(12) == b"HTTP/1.1 200"
        assert silent[0].recv(1) == b""


@pytest.mark.parametrize("headers", [b"a: b\r\n" * 101 + b"\r\n", b"a: " + b"b" * 2**14])
def test_too_many_headers(strict, headers):
    with connect(strict) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n" + headers)
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_pipelined_requests_are_not_queued(strict):
    with connect(strict) as connection:
        connection.sendall(HEALTH * 50)
        answers = connection.makefile("rb").read()
    assert (answers.count(b"HTTP/1.1"), b"connection: close" in answers) == (1, True)


def test_drain_timeout(tiny):
    model = tiny(max_position_embeddings=32768)
    with serving(model, "--drain-timeout", 0.5) as server, ThreadPoolExecutor() as pool:
        running = pool.submit(server.post, prompt="a", max_tokens=30_000, ignore_eos=True)
        eventually(lambda: server.metric("running_requests") == 1)
        server.process.terminate()
        assert running.result().json()["error"]["message"] == "The server is stopping."
        assert server.process.wait(30) == 0
