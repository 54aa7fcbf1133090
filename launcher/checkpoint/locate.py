"""Finding a model's files: in a folder, in the hub's cache, or on the hub."""

import glob
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from platformdirs import user_cache_path

from launcher import atomic
from launcher.checkpoint import files
from launcher.checkpoint.files import INDEX, WEIGHTS, Headers
from launcher.errors import LaunchError
from launcher.settings.schema import Settings

_SMALL_FILES = ["*.json", "*.py", "*.model", "*.tiktoken", "*.txt", "*.jsonl", "*.jinja"]
_CONFIGS = ("config.json", "hf_quant_config.json")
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
        return Checkpoint(part, all_shards(part))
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
    patterns = [*_SMALL_FILES, *map(glob.escape, wanted)]
    is_here = _has_tokenizer(found.folder) and set(wanted) <= set(_names(found.folder))
    if not (is_here and _cached(name, patterns)):
        from huggingface_hub import snapshot_download

        with _hub_errors(name):
            snapshot_download(name, revision=found.folder.name, allow_patterns=patterns)
    atomic.write_text(_noted_headers(found.folder), json.dumps(found.shards))
    return found.folder


def all_shards(folder: Path) -> dict[str, Headers]:
    """The headers of a model's files of weights, also of those that were left on the hub."""
    return files.optional_json(_noted_headers(folder)) | files.weight_files(folder)


def fingerprint(name: str, folder: Path) -> str:
    """Equal on machines that have the same model or adapter, even if each has only a part."""
    if not Path(name).is_absolute():
        return f"revision {folder.name[:12]}"
    digest = hashlib.sha256()
    for config in sorted(folder / each for each in (*_CONFIGS, "adapter_config.json")):
        digest.update(json.dumps(files.optional_json(config), sort_keys=True).encode())
    for path in sorted([*folder.glob(WEIGHTS), *folder.glob("adapters.safetensors")]):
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

    with _hub_errors(name):
        return Path(snapshot_download(name, allow_patterns=patterns))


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


def _cached(name: str, patterns: Sequence[str] = (*_SMALL_FILES, WEIGHTS)) -> Path | None:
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
    return (folder / "tokenizer_config.json").exists()


def _noted_headers(snapshot: Path) -> Path:
    """A snapshot's folder is named for its commit, whose files never change."""
    return user_cache_path("mlx-launcher") / "headers" / f"{snapshot.name}.json"


def _describe_folder(folder: Path) -> Checkpoint:
    unreadable = files.unreadable_weights(_names(folder))
    return Checkpoint(folder, files.weight_files(folder), _missing(folder), unreadable)


def _describe_repository(name: str) -> Checkpoint:
    import huggingface_hub as hub

    def headers(file: str) -> Headers:
        tensors = hub.parse_safetensors_file_metadata(name, file).tensors
        return {key: (each.dtype, each.shape) for key, each in tensors.items()}

    with _hub_errors(name):
        names = hub.list_repo_files(name)
    _refuse_gguf(name, names)
    if "config.json" not in names:
        raise LaunchError(f"{name} has no config.json, so it is no model for mlx-lm. Name another.")
    with _hub_errors(name), ThreadPoolExecutor(8) as pool:
        configs = [hub.hf_hub_download(name, file) for file in _CONFIGS if file in names]
        shards = [file for file in names if "/" not in file and fnmatch(file, WEIGHTS)]
        found = files.without_adapters(dict(zip(shards, pool.map(headers, shards), strict=True)))
    missing, unreadable = files.missing_shards(shards, {}), files.unreadable_weights(names)
    return Checkpoint(Path(configs[0]).parent, found, missing, unreadable)


def _missing(folder: Path) -> list[str]:
    try:
        return files.missing_shards(_names(folder), files.optional_json(folder / INDEX))
    except (LaunchError, TypeError, ValueError):  # mlx-lm never opens the index
        return files.missing_shards(_names(folder), {})


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if path.exists()]


def _refuse_gguf(name: str, names: Sequence[str]) -> None:
    suffixes = {Path(each).suffix.lower() for each in names}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise LaunchError(f"{name} {_GGUF}")


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client raises its own errors, its transport's and OSError
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"status {status}" if status else type(error).__name__
        raise LaunchError(
            f"{name} is not a folder here, and the hub did not give it ({cause}). Check the name "
            "and the network; a gated model needs `hf auth login`."
        ) from None
