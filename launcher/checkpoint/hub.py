"""Resolve a model's name to its files: in the Hugging Face cache, or by downloading them.

A name is a hub id, an absolute path, or that of a model from converted.py. Only the first is ever
downloaded. A `revision` is a branch, tag or commit on the hub; None is the main branch.
"""

import glob
import json
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from platformdirs import user_cache_path

from launcher import atomic
from launcher.checkpoint import converted, files, local
from launcher.checkpoint.files import (
    CONFIGS,
    GENERATION_CONFIG,
    INDEX,
    MODEL_FILES,
    WEIGHTS,
    Headers,
)
from launcher.checkpoint.hub_errors import HubUnreachable, hub_errors
from launcher.checkpoint.local import Checkpoint
from launcher.checkpoint.stamps import stamp_files
from launcher.checkpoint.text_files import optional_json, read_json
from launcher.errors import LaunchError
from launcher.settings.schema import Settings

# What mlx-lm downloads beside the weights. A snapshot that has these counts as complete.
_REQUIRED_FILES = [
    "*.json",
    "*.py",
    "tokenizer.model",
    "tiktoken.model",
    "*.tiktoken",
    "*.txt",
    "*.jsonl",
    "*.jinja",
]
SMALL_FILES = [
    *_REQUIRED_FILES,
    "*.model",  # SentencePiece's file has other names too
    files.POOLING_WEIGHTS,
]


def is_on_hub(name: str) -> bool:
    return not (Path(name).is_absolute() or converted.split_name(name)[1])


def repository_folder(name: str) -> Path:
    """Return the folder in which the hub's cache keeps, or would keep, all revisions of a model."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    with hub_errors(name):
        folder_name = repo_folder_name(repo_id=name, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / folder_name


def location(name: str, commit: str | None) -> Path:
    """Return the folder that has a model's files, or will have once they are downloaded."""
    if is_on_hub(name):
        return repository_folder(name) / "snapshots" / (commit or "")
    return converted.folder_of(name) or Path(name)


def describe(name: str, revision: str | None = None) -> Checkpoint:
    """Describe a model without downloading any weights.

    A complete cached snapshot is preferred, then one whose headers were saved, and then the hub. If
    the hub fails, a partly cached snapshot is used.
    """
    if not is_on_hub(name):
        return local.describe_folder(_local_folder(name, revision))
    cached = _cached_snapshot(name, revision)
    if cached and local.is_complete(cached):
        return local.describe_folder(cached)
    partial = _cached_snapshot(name, revision, ["config.json"])
    if partial and saved_headers_path(partial).exists():
        stamps = stamp_files(partial, MODEL_FILES)
        return Checkpoint(partial, all_shards(partial), stamps=stamps)
    try:
        return _describe_repository(name, revision)
    except LaunchError:
        if cached and any(cached.glob(WEIGHTS)):
            return local.describe_folder(cached)
        raise


def fetch_models(settings: Settings, shards: Collection[str] = ()) -> list[Path]:
    """Fetch the model and, if this machine runs one, the draft model. Return their folders.

    If `shards` is given, only those weights files of the model are downloaded.
    """
    name = str(settings.model.name)
    revision = settings.model.revision
    folders = [_fetch_shards(name, revision, shards) if shards else fetch(name, revision)]
    if settings.model.draft and not settings.cluster.rank:
        folders.append(fetch(settings.model.draft))
    return folders


def fetch(name: str, revision: str | None = None) -> Path:
    """Return the model's folder, downloading it with a progress bar if necessary."""
    folder = _fetch_files(name, revision, [*SMALL_FILES, WEIGHTS])
    if not any(folder.glob(WEIGHTS)):
        raise LaunchError(
            f"{name} has no {WEIGHTS} files, so it can be explained but not run. Fetch its weights."
        )
    return folder


def _fetch_shards(name: str, revision: str | None, shard_names: Collection[str]) -> Path:
    """Download only the weights files `shard_names`, and return the model's folder.

    The headers of all shards are saved, so that the model can be built again without the hub.
    """
    checkpoint = describe(name, revision)
    if not is_on_hub(name):
        return checkpoint.folder
    shard_patterns = list(map(glob.escape, shard_names))
    has_shards = set(shard_names) <= set(local.file_names(checkpoint.folder))
    is_downloaded = local.has_tokenizer(checkpoint.folder) and has_shards
    required = [*_REQUIRED_FILES, *shard_patterns]
    if not (is_downloaded and _cached_snapshot(name, revision, required)):
        from huggingface_hub import snapshot_download

        patterns = [*SMALL_FILES, *shard_patterns]
        with hub_errors(name):
            snapshot_download(name, revision=checkpoint.folder.name, allow_patterns=patterns)
    headers_path = saved_headers_path(checkpoint.folder)
    if not headers_path.exists():  # the cache may be read-only by now
        atomic.write_text(headers_path, json.dumps(checkpoint.shards))
    return checkpoint.folder


def all_shards(folder: Path) -> dict[str, Headers]:
    """Return the headers of all weights files, including those that were not downloaded."""
    saved = optional_json(saved_headers_path(folder))
    if not saved:
        return files.weight_files(folder)
    weight_map = files.read_weight_map(folder / INDEX)
    return files.choose_weights(str(folder), saved, weight_map, saved.__getitem__)


def fingerprint(name: str, folder: Path) -> str:
    """Return an id that is equal on machines with the same model or adapter.

    A hub model is identified by its commit, so each machine may hold different shards.
    """
    if is_on_hub(name):
        return f"revision {folder.name[:12]}"
    return f"checksum {local.checksum(folder)[:12]}"


def fetch_code(name: str, revision: str | None = None) -> Path:
    """Return the folder of a model that has its own Python code, without fetching weights."""
    return _fetch_files(name, revision, SMALL_FILES)


def _local_folder(name: str, revision: str | None) -> Path:
    """Return the folder of a model that is not on the hub."""
    if Path(name).is_absolute():
        return local.checked_folder(name)
    return converted.checked_folder(name, revision)


def _fetch_files(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Return the model's folder. Unless it is fully cached, download the files in `patterns`."""
    if not is_on_hub(name):
        return _local_folder(name, revision)
    cached = _cached_snapshot(name, revision)
    if cached and local.is_complete(cached):
        return cached
    from huggingface_hub import snapshot_download

    try:
        with hub_errors(name):
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except HubUnreachable:
        if cached and any(cached.glob(WEIGHTS)):  # it may load without the files that it lacks
            return cached
        raise


def _cached_snapshot(
    name: str,
    revision: str | None,
    patterns: Sequence[str] = (*_REQUIRED_FILES, WEIGHTS, files.POOLING_WEIGHTS),
) -> Path | None:
    """Return the model's snapshot in the hub's cache, or None. No request is sent."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(
            snapshot_download(
                name, revision=revision, allow_patterns=[*patterns], local_files_only=True
            )
        )
    except (OSError, ValueError):
        return None
    local.refuse_gguf(name, local.file_names(folder))
    return folder if (folder / "config.json").exists() else None


def saved_headers_path(snapshot: Path) -> Path:
    """Return the file in which the headers of a partly downloaded snapshot are saved.

    The file is named for the snapshot's commit, whose content never changes.
    """
    return user_cache_path("mlx-launcher") / "headers" / f"{snapshot.name}.json"


def _describe_repository(name: str, revision: str | None) -> Checkpoint:
    """Describe a model on the hub, downloading only its configs, index and safetensors headers."""
    import huggingface_hub as hub

    def read_headers(file: str) -> Headers:
        tensors = hub.parse_safetensors_file_metadata(name, file, revision=revision).tensors
        return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}

    with hub_errors(name):
        names = hub.list_repo_files(name, revision=revision)
    local.refuse_gguf(name, names)
    if "config.json" not in names:
        raise LaunchError(f"{name} has no config.json, so it is no model for mlx-lm. Name another.")
    candidates = [file for file in names if "/" not in file and fnmatch(file, WEIGHTS)]
    with hub_errors(name), ThreadPoolExecutor(8) as pool:
        wanted = (*CONFIGS, GENERATION_CONFIG, *files.IMAGE_PROCESSOR_CONFIGS, INDEX)
        configs = [file for file in wanted if file in names]
        paths = [hub.hf_hub_download(name, file, revision=revision) for file in configs]
        for file in files.pooling_configs(names, read_json(Path(paths[0]))):
            hub.hf_hub_download(name, file, revision=revision)
        headers = dict(zip(candidates, pool.map(read_headers, candidates), strict=True))
    folder = Path(paths[0]).parent
    weight_map = files.read_weight_map(folder / INDEX)
    shards = files.choose_weights(name, candidates, weight_map, headers.__getitem__)
    has_tokenizer = files.has_vocabulary(names) or "tokenizer_config.json" in names
    return Checkpoint(
        folder,
        shards,
        missing=files.missing_shards(candidates, weight_map),
        unreadable=files.unreadable_weights(names),
        lacks_tokenizer=bool(shards) and not has_tokenizer,
        stamps=stamp_files(folder, MODEL_FILES),
    )
