"""Finding a model's files: in a folder, in the hub's cache, or on the hub."""

import glob
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from platformdirs import user_cache_path

from launcher import atomic
from launcher.checkpoint import files
from launcher.checkpoint.files import CONFIGS, INDEX, MODEL_FILES, WEIGHTS, Headers
from launcher.checkpoint.hub_errors import HubUnreachable, hub_errors
from launcher.checkpoint.stamps import stamp_files
from launcher.checkpoint.text_files import optional_json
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
_SMALL_FILES = [*_REQUIRED_FILES, "*.model"]  # SentencePiece's file has other names too
_GGUF = (
    "is in the GGUF format, which mlx-lm does not read. Name the model's MLX or safetensors "
    "release; mlx-community on the hub has most."
)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path  # it has config.json
    shards: Mapping[str, Headers]  # by the name of each file of weights, here or on the hub
    missing: Sequence[str] = ()  # shards; a model may load without them
    unreadable: str | None = None  # a file of its weights, if they are all in another format
    lacks_tokenizer: bool = False  # though it has weights
    stamps: Mapping[str, str] = field(default_factory=dict, compare=False)  # of the files here

    @cached_property
    def headers(self) -> Headers:
        return {key: each for shard in self.shards.values() for key, each in shard.items()}


def describe(name: str) -> Checkpoint:
    """No weight is fetched."""
    if Path(name).is_absolute():
        return _describe_folder(_checked(name))
    cached = _cached(name)
    if cached and _is_whole(cached):
        return _describe_folder(cached)
    if (part := _cached(name, ["config.json"])) and _noted_headers(part).exists():
        stamps = stamp_files(part, MODEL_FILES)
        return Checkpoint(part, all_shards(part), stamps=stamps)
    try:
        return _describe_repository(name)
    except LaunchError:
        if cached and any(cached.glob(WEIGHTS)):
            return _describe_folder(cached)
        raise


def fetch_models(settings: Settings, shards: Collection[str] = ()) -> list[Path]:
    """The folders of the model and, if this machine runs one, of the draft model.

    With `shards`, the model's other files of weights are not downloaded.
    """
    name, draft = str(settings.model.name), None if settings.cluster.rank else settings.model.draft
    return [
        _fetch_shards(name, shards) if shards else fetch(name),
        *([fetch(draft)] if draft else []),
    ]


def fetch(name: str) -> Path:
    """The model's folder, downloaded with a progress bar if it is not here yet."""
    folder = _folder_with(name, [*_SMALL_FILES, WEIGHTS])
    if not any(folder.glob(WEIGHTS)):
        raise LaunchError(
            f"{name} has no {WEIGHTS} files, so it can be explained but not run. Fetch its weights."
        )
    return folder


def _fetch_shards(name: str, wanted: Collection[str]) -> Path:
    """The model's folder with these files of weights, and perhaps no others.

    The headers of the rest are noted, so that the model can be built again without the hub.
    """
    found = describe(name)
    if Path(name).is_absolute():
        return found.folder
    shards = list(map(glob.escape, wanted))
    is_here = _has_tokenizer(found.folder) and set(wanted) <= set(_names(found.folder))
    if not (is_here and _cached(name, [*_REQUIRED_FILES, *shards])):
        from huggingface_hub import snapshot_download

        patterns = [*_SMALL_FILES, *shards]
        with hub_errors(name):
            snapshot_download(name, revision=found.folder.name, allow_patterns=patterns)
    if not (note := _noted_headers(found.folder)).exists():  # the cache may be read-only by now
        atomic.write_text(note, json.dumps(found.shards))
    return found.folder


def all_shards(folder: Path) -> dict[str, Headers]:
    """The headers of a model's files of weights, also of those that were left on the hub."""
    noted = optional_json(_noted_headers(folder))
    if not noted:
        return files.weight_files(folder)
    weight_map = files.read_weight_map(folder / INDEX)
    return files.choose_weights(str(folder), noted, weight_map, noted.__getitem__)


def fingerprint(name: str, folder: Path) -> str:
    """Equal on machines that have the same model or adapter, even if each has only a part."""
    if not Path(name).is_absolute():
        return f"revision {folder.name[:12]}"
    digest = hashlib.sha256()
    for config in sorted(folder / each for each in (*CONFIGS, "adapter_config.json")):
        digest.update(json.dumps(optional_json(config), sort_keys=True).encode())
    shards = [folder / shard for shard in files.weight_files(folder)]
    for path in sorted([*shards, *folder.glob("adapters.safetensors")]):
        for sample in files.sample_tensors(path):
            digest.update(sample)
    return f"checksum {digest.hexdigest()[:12]}"


def fetch_code(name: str) -> Path:
    """The folder of a model that brings its own Python code, without its weights."""
    return _folder_with(name, _SMALL_FILES)


def _folder_with(name: str, patterns: list[str]) -> Path:
    if Path(name).is_absolute():
        return _checked(name)
    if (cached := _cached(name)) and _is_whole(cached):
        return cached
    from huggingface_hub import snapshot_download

    try:
        with hub_errors(name):
            return Path(snapshot_download(name, allow_patterns=patterns))
    except HubUnreachable:
        if cached and any(cached.glob(WEIGHTS)):  # it may load without the files that it lacks
            return cached
        raise


def _checked(name: str) -> Path:
    folder = Path(name)
    _refuse_gguf(name, [folder.name] if folder.is_file() else _names(folder))
    if (folder / "config.json").is_file():
        return folder
    if (folder / "adapter_config.json").is_file():
        raise LaunchError(
            f"{name} holds an adapter. Give it to --adapter-path, and its base model to --model."
        )
    raise LaunchError(f"{name} is not a folder with a config.json. Name the model's folder.")


def _cached(name: str, patterns: Sequence[str] = (*_REQUIRED_FILES, WEIGHTS)) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=[*patterns], local_files_only=True))
    except (OSError, ValueError):
        return None
    _refuse_gguf(name, _names(folder))
    return folder if (folder / "config.json").exists() else None


def _is_whole(folder: Path) -> bool:
    """Explaining a model leaves a snapshot with config.json alone, and a download can break off."""
    return _has_tokenizer(folder) and any(folder.glob(WEIGHTS)) and not _missing(folder)


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").exists() and not files.lacks_tokenizer(folder)


def _noted_headers(snapshot: Path) -> Path:
    """A snapshot's folder is named for its commit, whose files never change."""
    return user_cache_path("mlx-launcher") / "headers" / f"{snapshot.name}.json"


def _describe_folder(folder: Path) -> Checkpoint:
    stamps = stamp_files(folder, MODEL_FILES)  # first, so that a change from here on is noticed
    shards = files.weight_files(folder)
    return Checkpoint(
        folder,
        shards,
        missing=_missing(folder),
        unreadable=files.unreadable_weights(_names(folder)),
        lacks_tokenizer=bool(shards) and files.lacks_tokenizer(folder),
        stamps=stamps,
    )


def _describe_repository(name: str) -> Checkpoint:
    import huggingface_hub as hub

    def read_headers(file: str) -> Headers:
        tensors = hub.parse_safetensors_file_metadata(name, file).tensors
        return {key: (each.dtype, each.shape) for key, each in tensors.items()}

    with hub_errors(name):
        names = hub.list_repo_files(name)
    _refuse_gguf(name, names)
    if "config.json" not in names:
        raise LaunchError(f"{name} has no config.json, so it is no model for mlx-lm. Name another.")
    candidates = [file for file in names if "/" not in file and fnmatch(file, WEIGHTS)]
    with hub_errors(name), ThreadPoolExecutor(8) as pool:
        paths = [hub.hf_hub_download(name, file) for file in (*CONFIGS, INDEX) if file in names]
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


def _missing(folder: Path) -> list[str]:
    return files.missing_shards(_names(folder), files.read_weight_map(folder / INDEX))


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if path.exists()]


def _refuse_gguf(name: str, names: Sequence[str]) -> None:
    suffixes = {Path(each).suffix.lower() for each in names}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise LaunchError(f"{name} {_GGUF}")
