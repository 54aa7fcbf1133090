"""Web pages cannot call the server, by their own origin or by rebinding DNS."""

import asyncio
import socket

import httpx
import pytest

from server.app import create_app
from server.service import Service
from tests.support.plans import plan_for

KEY = {"api_key": "hunter2"}
OPEN = {"host": "0.0.0.0", "allow_unauthenticated": True}


@pytest.fixture
def client_for(tiny):
    """Make a client of the real routes and middleware. It has no socket and no engine."""

    def make(**server_settings):
        plan = plan_for(tiny(), {f"server.{key}": value for key, value in server_settings.items()})
        transport = httpx.ASGITransport(create_app(Service(plan), plan))
        client = httpx.AsyncClient(
            transport=transport, base_url="http://127.0.0.1:8080", headers={"x-api-key": "hunter2"}
        )

        def request(method="GET", path="/v1/models", **headers):
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            return asyncio.run(client.request(method, path, headers=headers))

        return request

    return make


def served_hosts(request, hosts):
    statuses = {host: request(host=host).status_code for host in hosts}
    assert set(statuses.values()) <= {200, 403}
    return [host for host, status in statuses.items() if status == 200]


@pytest.mark.parametrize("settings", [{}, KEY, OPEN, {"cors_origins": ["http://app.test"]}])
def test_a_foreign_origin_is_refused_on_every_route(client_for, settings):
    request = client_for(**settings)
    routes = [
        ("POST", "/v1/chat/completions"),
        ("POST", "/v1/messages"),
        ("OPTIONS", "/v1/completions"),
        ("GET", "/v1/plan"),
        ("GET", "/health"),
    ]
    origins = [
        "https://evil.test",
        "null",
        "http://127.0.0.1:3000",
        "http://127.0.0.1:8080.evil.test",
        "http://app.test.evil.test",
        "http://app-test",
        "chrome-extension://abc",
    ]
    for method, path in routes:
        for origin in origins:
            response = request(method, path, origin=origin, access_control_request_method="POST")
            assert response.status_code == 403
            message = response.json()["error"]["message"]
            assert origin in message and "server.cors_origins" in message
            assert "access-control-allow-origin" not in response.headers


def test_listed_origins_are_served_with_cors_headers(client_for):
    listed = ["https://App.test/", "moz-extension://*", "http://[::1]:3000", "null"]
    request = client_for(cors_origins=listed)
    for origin in ("https://app.test", "moz-extension://1f-2e", "http://[::1]:3000", "null"):
        preflight = request("OPTIONS", origin=origin, access_control_request_method="POST")
        for response in (preflight, request(origin=origin)):
            assert response.status_code == 200
            assert response.headers["access-control-allow-origin"] == origin
    assert client_for(cors_origins=["*"])(origin="https://any.test").status_code == 200


def test_a_page_behind_the_same_proxy_is_not_foreign(client_for):
    headers = {"host": "chat.test", "origin": "https://chat.test"}
    assert client_for(allowed_hosts=["chat.test"])(**headers).status_code == 200
    assert client_for(**KEY)(**headers).status_code == 200
    assert client_for()(**headers).json()["error"]["code"] == "host_not_allowed"


def test_a_loopback_server_answers_only_to_names_that_cannot_be_rebound(client_for):
    request = client_for()
    local = [
        "localhost",
        "LocalHost.:8080",
        "app.localhost",
        "127.0.0.1:9",
        "0.0.0.0:8080",
        "192.168.1.5",
        "[::1]",
        "[::1]:8080",
        "host.docker.internal:8080",
    ]
    foreign = [
        "evil.test:8080",
        "localhost.evil.test",
        "127.0.0.1.evil.test",
        "evillocalhost",
        "evil.test/.localhost",
        "localhost:80@evil.test",
        "printer",
        "printer.local",
        "[::1",
        b"\xff",
    ]
    assert served_hosts(request, local + foreign) == local
    assert "server.allowed_hosts" in request(host="evil.test").json()["error"]["message"]


def test_allowed_hosts_adds_names(client_for):
    request = client_for(allowed_hosts=["LLM.test:443", "*.corp.test", "https://pasted.test/v1"])
    allowed = ["llm.test", "llm.test.:8080", "a.b.corp.test", "pasted.test", "localhost"]
    assert served_hosts(request, [*allowed, "a.llm.test", "evilcorp.test"]) == allowed
    assert served_hosts(client_for(allowed_hosts=["*"]), ["any.test"])


def test_a_server_open_to_the_network_answers_to_private_names(client_for):
    private = ["llm:8080", "studio.local", "llm.default.svc.cluster.local", socket.gethostname()]
    assert served_hosts(client_for(**OPEN), [*private, "evil.test"]) == private


def test_with_a_key_any_host_is_served_unless_hosts_are_listed(client_for):
    hosts = ["llm.test", "other.test"]
    assert served_hosts(client_for(**KEY), hosts) == hosts
    assert served_hosts(client_for(**KEY, allowed_hosts=["llm.test"]), hosts) == ["llm.test"]


def test_the_log_names_a_refused_origin_once(client_for, caplog):
    request = client_for()
    for _ in range(3):
        request(origin="app://obsidian.md")
    assert caplog.text.count("app://obsidian.md") == 1
