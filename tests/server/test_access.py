import socket

import pytest

from server.api.routes import GENERATING, QUERYING
from tests.support.commands import launch, serving

pytestmark = pytest.mark.e2e


def test_the_key_guards_everything_but_health(tiny):
    with serving(tiny(), "--api-key", "hunter2", "--cors-origins", "http://app.test") as server:
        assert server.get("/health").status_code == 200
        for path in ("/v1/models", "/v1/plan", "/v1/status", "/metrics", "/nowhere"):
            for header in (b"", b"Bearer hunter", b"Basic hunter2", b"Bearer \xff"):
                assert server.get(path, headers={"Authorization": header}).status_code == 401
        plan = server.get("/v1/plan", headers={"Authorization": "Bearer hunter2"})
        assert plan.status_code == 200
        for path in (*GENERATING, *QUERYING):
            for key, status in (("hunter", 401), ("hunter2", 400)):
                assert server.http.post(path, headers={"x-api-key": key}).status_code == status
        port = ("--port", server.url.rpartition(":")[2])
        assert "needs its API key" in launch("status", *port).stderr
        assert launch("status", *port, env={"LAUNCH_SERVER__API_KEY": "hunter2"}).returncode == 0
        assert "hunter" not in plan.text + server.log

        def allowed(origin):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            return server.http.options("/v1/completions", headers=headers).headers.get(
                "Access-Control-Allow-Origin"
            )

        assert (allowed("http://app.test"), allowed("http://other.test")) == (
            "http://app.test",
            None,
        )


def test_cors_is_off_by_default(server):
    headers = server.get("/v1/models", headers={"Origin": "http://app.test"}).headers
    assert "Access-Control-Allow-Origin" not in headers


def test_beyond_loopback_needs_a_key_or_a_flag(tiny):
    done = launch("--model", tiny(), "--host", "0.0.0.0")
    assert done.returncode == 2
    assert "--allow-unauthenticated" in done.stderr


def test_the_model_is_named_once(tiny):
    done = launch("serve", tiny(), "--model", "other")
    assert (done.returncode, "Name the model once" in done.stderr) == (2, True)


def test_a_busy_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = launch("--model", tiny(), "--port", taken.getsockname()[1])
    assert done.returncode == 1
    assert done.stderr.endswith("the port is already in use. Choose another with --port.\n")


def test_curl_is_served_and_the_same_request_from_a_web_page_is_not(server):
    def post(**headers):
        body = '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}'
        headers["Content-Type"] = "application/x-www-form-urlencoded"  # what `curl -d` sends
        return server.http.post("/v1/chat/completions", content=body, headers=headers).status_code

    assert [post(), post(Origin="https://evil.test"), post(Host="evil.test")] == [200, 403, 403]
