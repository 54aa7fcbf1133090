"""Downloads and their error messages, using the hub's real client on a mock transport."""

import errno
import json
import os
import struct

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from launcher import atomic
from launcher.checkpoint import describe, fetch, fetch_models
from launcher.checkpoint import hub as hub_module
from launcher.checkpoint.files import INDEX
from launcher.engine.model.unchanged import check_unchanged
from launcher.engine.sizing.measure import size_model
from launcher.errors import FolderChanged, LaunchError
from tests.support.hub import NAME, MockHub, files_of, httpx, in_process
from tests.support.plans import plan_for


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with in_process(MockHub(files_of(tiny())), tmp_path, monkeypatch) as mock:
        yield mock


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
