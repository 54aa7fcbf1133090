"""Finding a model's files: in a folder, in the hub's cache, or on the hub."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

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
    headers: Headers  # empty if there are no weights
    missing: Sequence[str] = ()  # shards; a model may load without them


def describe(name: str) -> Checkpoint:
    """No weight is fetched."""
    if Path(name).is_absolute():
        return _describe_folder(_checked(name))
    cached = _cached(name)
    if cached and _is_whole(cached):
        return _describe_folder(cached)
    try:
        return _describe_repository(name)
    except LaunchError:
        if cached and any(cached.glob(WEIGHTS)):
            return _describe_folder(cached)
        raise


def fetch_models(settings: Settings) -> list[Path]:
    """The folders of the model and, if there is one, of the draft model."""
    return [fetch(name) for name in (settings.model.name, settings.model.draft) if name]


def fetch(name: str) -> Path:
    """The model's folder, downloaded with a progress bar if it is not here yet."""
    folder = _folder_with(name, [*_SMALL_FILES, WEIGHTS])
    if not any(folder.glob(WEIGHTS)):
        raise LaunchError(f"{name} has no {WEIGHTS} files, so it can be explained but not run.")
    return folder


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


def _cached(name: str) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        patterns = [*_SMALL_FILES, WEIGHTS]
        folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
    except (OSError, ValueError):
        return None
    _refuse_gguf(name, _names(folder))
    return folder if (folder / "config.json").exists() else None


def _is_whole(folder: Path) -> bool:
    """Explaining a model leaves a snapshot with config.json alone, and a download can break off."""
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    return has_tokenizer and any(folder.glob(WEIGHTS)) and not _missing(folder)


def _describe_folder(folder: Path) -> Checkpoint:
    headers = files.join_headers(files.weight_files(folder).values())
    return Checkpoint(folder, headers, _missing(folder))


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
        joined = files.join_headers(pool.map(headers, shards))
    return Checkpoint(Path(configs[0]).parent, joined, files.missing_shards(shards, {}))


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
