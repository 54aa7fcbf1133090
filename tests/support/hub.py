"""A stand-in for the Hugging Face hub, which its real client can talk to."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

httpx = getattr(_http, "httpx2", None) or _http.httpx  # whichever this release of the client uses
NAME = "tests/model"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class MockHub:
    """One repository, under any name. `files` and `commit` are those of its main branch."""

    def __init__(self, files):
        self.files = files
        self.commit = "c" * 40
        self.tags = {}  # each has a commit and its files
        self.refusal = None  # a response for the paths that contain `refused_path`
        self.refused_path = ""

    def respond(self, request):
        path = request.url.path
        if isinstance(self.refusal, Exception):
            raise self.refusal
        if self.refusal and self.refused_path in path:
            return httpx.Response(self.refusal[0], headers=self.refusal[1])
        _, _, _, route, revision, file_name = [
            *path.removeprefix("/api/models").split("/", 5),
            *[""] * 3,
        ][:6]
        revisions = {"main": (self.commit, self.files), **self.tags}
        revisions |= {commit: (commit, files) for commit, files in revisions.values()}
        if (revision or "main") not in revisions:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = revisions[revision or "main"]
        if route == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": self.etag(data)}
                for name, data in files.items()
            ]
            return httpx.Response(200, json=tree)
        if route != "resolve":
            return httpx.Response(200, json={"id": NAME, "sha": commit})
        data = files[file_name]
        headers = {"X-Repo-Commit": commit, "ETag": self.etag(data)}
        if request.headers.get("Range"):
            first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            return httpx.Response(206, headers=headers, content=data[first : last + 1])
        return httpx.Response(200, headers=headers, content=data)

    def etag(self, data):
        return hashlib.sha1(data).hexdigest()


@contextmanager
def in_process(mock, home, monkeypatch):
    """Send this process's requests to `mock`, and keep its cache under `home`."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(home / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    hooks = {"request": [_http.hf_request_event_hook]}  # it enforces HF_HUB_OFFLINE
    transport = httpx.MockTransport(mock.respond)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport, event_hooks=hooks))
    try:
        yield mock
    finally:
        huggingface_hub.set_client_factory(_http.default_client_factory)


@contextmanager
def on_loopback(mock, home):
    """Serve `mock` on a free port, and yield the variables with which a command uses it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = f"http://127.0.0.1{self.path}"
            response = mock.respond(httpx.Request("GET", url, headers=dict(self.headers)))
            self.send_response(response.status_code)
            for header in response.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(home),
                "HF_HUB_CACHE": str(home / "hub"),
                "HF_ASSETS_CACHE": str(home / "assets"),
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            }
        finally:
            server.shutdown()
