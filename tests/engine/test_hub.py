"""Downloads and their error messages, using the hub's real client on a mock transport."""

import errno
import hashlib
import json
import os
import struct

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from launcher import atomic
from launcher.checkpoint import describe, fetch, fetch_models
from launcher.checkpoint import hub as hub_module
from launcher.checkpoint.files import INDEX
from launcher.engine.model.unchanged import check_unchanged
from launcher.engine.sizing.measure import size_model
from launcher.errors import FolderChanged, LaunchError
from tests.support.plans import plan_for

httpx = getattr(_http, "httpx2", None) or _http.httpx  # whichever this release of the client uses
NAME = "tests/model"


class MockHub:
    def __init__(self, files):
        self.files = files
        self.commit = "c" * 40
        self.refusal = None  # a response for the paths that contain `refused_path`
        self.refused_path = ""

    def respond(self, request):
        path = request.url.path
        if isinstance(self.refusal, Exception):
            raise self.refusal
        if self.refusal and self.refused_path in path:
            return httpx.Response(self.refusal[0], headers=self.refusal[1])
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": self.etag(data)}
                for name, data in self.files.items()
            ]
            return httpx.Response(200, json=tree)
        if "/resolve/" not in path:
            return httpx.Response(200, json={"id": NAME, "sha": self.commit})
        data = self.files[path.split("/", 5)[5]]
        headers = {"X-Repo-Commit": self.commit, "ETag": self.etag(data)}
        if request.headers.get("Range"):
            first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            return httpx.Response(206, headers=headers, content=data[first : last + 1])
        return httpx.Response(200, headers=headers, content=data)

    def etag(self, data):
        return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    mock = MockHub({path.name: path.read_bytes() for path in tiny().iterdir()})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    hooks = {"request": [_http.hf_request_event_hook]}  # it enforces HF_HUB_OFFLINE
    transport = httpx.MockTransport(mock.respond)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport, event_hooks=hooks))
    yield mock
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("has_tokenizer_config", [True, False])
def test_what_mlx_lm_cached_is_served_offline(hub, monkeypatch, has_tokenizer_config):
    hub.files["original/tokenizer.model"] = b"never fetched by mlx-lm"
    if not has_tokenizer_config:
        del hub.files["tokenizer_config.json"]
    cached = huggingface_hub.snapshot_download(NAME, allow_patterns=DEFAULT_ALLOW_PATTERNS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(describe(NAME).folder) == str(fetch(NAME)) == cached


def test_a_download_that_broke_off_is_finished_or_refused_offline(hub, monkeypatch):
    (fetch(NAME) / "tokenizer.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LaunchError, match="HF_HUB_OFFLINE is set"):
        fetch(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert (fetch(NAME) / "tokenizer.json").exists()


def test_a_repository_is_sized_by_its_indexed_weights(hub):
    weights = hub.files["model_old.safetensors"] = hub.files["model.safetensors"]
    with pytest.raises(LaunchError, match=r"in both model\.safetensors and model_old"):
        describe(NAME)
    (length,) = struct.unpack("<Q", weights[:8])
    weight_map = dict.fromkeys(json.loads(weights[8 : 8 + length]), "model.safetensors")
    hub.files[INDEX] = json.dumps({"weight_map": weight_map}).encode()
    assert list(describe(NAME).shards) == ["model.safetensors"]


def test_a_repository_that_moves_on_between_the_plan_and_the_download_is_refused(hub):
    (model_spec,) = size_model(NAME, [None], None, None, False)
    hub.commit = "d" * 40
    with pytest.raises(FolderChanged, match="has changed on the hub"):
        check_unchanged(fetch(NAME), model_spec)


def test_files_that_are_downloaded_after_the_plan_are_no_change(hub):
    (model_spec,) = size_model(NAME, [None], None, None, False)
    check_unchanged(fetch(NAME), model_spec)


@pytest.mark.parametrize("action", [describe, fetch])
@pytest.mark.parametrize(
    ("path", "status", "headers", "words"),
    [
        ("/resolve/", 401, {"X-Error-Code": "GatedRepo"}, "is gated. Ask for access"),
        ("/resolve/", 403, {"X-Error-Code": "GatedRepo"}, "is gated. Ask for access"),
        ("", 404, {"X-Error-Code": "RepoNotFound"}, "no such repository"),
        ("", 401, {"X-Error-Message": "Invalid username or password."}, "no such repository"),
        ("", 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "token"),
        ("", 401, {"X-Error-Message": "User Access Token is expired"}, "Token is expired"),
        ("/resolve/", 403, {"X-Error-Message": "Enable gated repos"}, "refused the access token"),
        ("", 429, {}, "answered 429.* Try again later"),
        ("", 503, {}, "answered 503.* Try again later"),
    ],
)
def test_a_refusal_is_named(hub, action, path, status, headers, words):
    hub.refusal = status, headers
    hub.refused_path = path
    with pytest.raises(LaunchError, match=words):
        action(NAME)


@pytest.mark.parametrize("action", [describe, fetch])
def test_a_failed_connection_is_named(hub, action):
    hub.refusal = httpx.ConnectError("Connection refused")
    with pytest.raises(LaunchError, match=r"Connection refused\)\. Check the network"):
        action(NAME)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.ENOSPC, "full"), f"{os.strerror(errno.ENOSPC)}. Free some space"),
        (RuntimeError("IO Error: No space left on device (os error 28)"), "Free some space"),
        (OSError(errno.EACCES, "denied"), "Permission denied. Make it writable"),
        (OSError(errno.EROFS, "read-only"), "Read-only file system. Make it writable"),
    ],
)
def test_a_disk_that_takes_no_download_is_named(hub, monkeypatch, error, words):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(file_download, "http_get", fail)
    with pytest.raises(LaunchError, match=f"into {constants.HF_HUB_CACHE}: .*{words}"):
        fetch(NAME)


def test_a_cache_that_cannot_be_made_is_named(hub, tmp_path):
    (tmp_path / "hub").touch()
    with pytest.raises(LaunchError, match=r"Not a directory\. Make it writable"):
        fetch(NAME)


def test_a_node_starts_again_without_writing_to_the_cache(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_module, "user_cache_path", lambda _: tmp_path / "cache")
    settings = plan_for(NAME).settings
    folders = fetch_models(settings, ["model.safetensors"])
    monkeypatch.setattr(atomic, "write_text", lambda *_: pytest.fail("The cache was written to."))
    assert fetch_models(settings, ["model.safetensors"]) == folders
