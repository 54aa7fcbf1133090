"""Finding a model's files: in a folder, in the hub's cache, or on the hub."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.settings.schema import Settings

Headers = dict[str, tuple[str, list[int]]]  # each tensor's safetensors dtype and shape

_WEIGHTS = "model*.safetensors"
_SMALL_FILES = ["*.json", "*.py", "*.model", "*.tiktoken", "*.txt", "*.jsonl", "*.jinja"]
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def describe(name: str) -> tuple[Path, Headers | None]:
    """A folder with the model's config.json, and its tensors' headers. No weight is fetched."""
    if folder := _local(name):
        return folder, _read_headers(folder) or None
    import huggingface_hub as hub

    with _hub_errors(name):
        folder = Path(hub.hf_hub_download(name, "config.json")).parent
        try:
            files = hub.get_safetensors_metadata(name).files_metadata.values()
        except hub.errors.NotASafetensorsRepoError:
            return folder, None
    return folder, {k: (t.dtype, t.shape) for file in files for k, t in file.tensors.items()}


def fetch_models(settings: Settings) -> list[Path]:
    """The folders of the model and, if there is one, of the draft model."""
    return [fetch(name) for name in (settings.model.name, settings.model.draft) if name]


def fetch(name: str) -> Path:
    """The model's folder, downloaded with a progress bar if it is not here yet."""
    folder = _local(name)
    if folder is None:
        from huggingface_hub import snapshot_download

        with _hub_errors(name):
            folder = Path(snapshot_download(name, allow_patterns=[*_SMALL_FILES, _WEIGHTS]))
    if not any(folder.glob(_WEIGHTS)):
        raise LaunchError(f"{name} has no {_WEIGHTS} files, so it can be explained but not run.")
    return folder


def fetch_code(name: str) -> Path:
    """The folder of a model that brings its own Python code, without its weights."""
    from huggingface_hub import snapshot_download

    with _hub_errors(name):
        return _local(name) or Path(snapshot_download(name, allow_patterns=_SMALL_FILES))


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LaunchError(f"Cannot read {path}: {error}. Fetch the model again.") from None
    if not isinstance(document, dict):
        raise LaunchError(f"{path} holds no JSON object. Fetch the model again.")
    return document


def _local(name: str) -> Path | None:
    path = Path(name)
    if path.is_absolute():
        if not (path / "config.json").is_file():
            raise LaunchError(
                f"{name} is not a folder with a config.json. Name the model's folder."
            )
        return path
    from huggingface_hub import snapshot_download

    try:
        patterns = [*_SMALL_FILES, _WEIGHTS]
        folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
    except (OSError, ValueError):
        return None
    # Explaining a model leaves a snapshot with config.json alone, and a download can break off.
    index = folder / "model.safetensors.index.json"
    shards = (
        set(read_json(index)["weight_map"].values()) if index.exists() else {"model.safetensors"}
    )
    needed = [*shards, "config.json", "tokenizer_config.json"]
    return folder if all((folder / file).exists() for file in needed) else None


def _read_headers(folder: Path) -> Headers:
    headers: Headers = {}
    for path in sorted(folder.glob(_WEIGHTS)):
        try:
            with path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                tensors = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
            tensors.pop("__metadata__", None)
            headers |= {key: (each["dtype"], each["shape"]) for key, each in tensors.items()}
        except (OSError, ValueError, KeyError, struct.error):
            raise LaunchError(f"{path} is not a safetensors file. Fetch the model again.") from None
    return headers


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
