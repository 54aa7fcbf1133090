"""Validate and describe a model's folder on this machine. Nothing here contacts the hub."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from launcher.checkpoint import files
from launcher.checkpoint.files import CONFIGS, INDEX, MODEL_FILES, WEIGHTS, Headers
from launcher.checkpoint.stamps import stamp_files
from launcher.checkpoint.text_files import optional_json
from launcher.errors import LaunchError

_GGUF_MESSAGE = (
    "is in the GGUF format, which mlx-lm does not read. Name the model's MLX or safetensors "
    "release; mlx-community on the hub has most."
)


@dataclass(frozen=True)
class Checkpoint:
    """What is known about a model's files, without loading any weights."""

    folder: Path  # holds config.json, but perhaps not the weights
    shards: Mapping[str, Headers]  # by the name of each weights file, local or on the hub
    missing: Sequence[str] = ()  # names of absent shards; the model may not need them
    unreadable: str | None = None  # a weights file, if mlx-lm can load none of them
    lacks_tokenizer: bool = False  # set only if the model has weights
    stamps: Mapping[str, str] = field(default_factory=dict, compare=False)  # local files' digests

    @cached_property
    def headers(self) -> Headers:
        return {key: header for shard in self.shards.values() for key, header in shard.items()}


def checked_folder(name: str) -> Path:
    """Return the path `name` if it is a model's folder. Otherwise raise, saying what it is."""
    folder = Path(name)
    refuse_gguf(name, [folder.name] if folder.is_file() else file_names(folder))
    if (folder / "config.json").is_file():
        return folder
    if (folder / "adapter_config.json").is_file():
        raise LaunchError(
            f"{name} holds an adapter. Give it to --adapter-path, and its base model to --model."
        )
    raise LaunchError(f"{name} is not a folder with a config.json. Name the model's folder.")


def describe_folder(folder: Path) -> Checkpoint:
    """Describe the model in a folder, from its safetensors headers."""
    stamps = stamp_files(folder, MODEL_FILES)  # first, so that a change from here on is noticed
    shards = files.weight_files(folder)
    return Checkpoint(
        folder,
        shards,
        missing=missing_shards(folder),
        unreadable=files.unreadable_weights(file_names(folder)),
        lacks_tokenizer=bool(shards) and files.lacks_tokenizer(folder),
        stamps=stamps,
    )


def checksum(folder: Path) -> str:
    """Hash a model's or adapter's configs, its tensor headers and samples of its weights."""
    digest = hashlib.sha256()
    for config in sorted(folder / file_name for file_name in (*CONFIGS, "adapter_config.json")):
        digest.update(json.dumps(optional_json(config), sort_keys=True).encode())
    shards = [folder / shard for shard in files.weight_files(folder)]
    for path in sorted([*shards, *folder.glob("adapters.safetensors")]):
        for sample in files.sample_tensors(path):
            digest.update(sample)
    return digest.hexdigest()


def is_complete(folder: Path) -> bool:
    """Return whether a folder has a tokenizer and all shards.

    A cached snapshot may not: `launch explain` fetches only the configs, and a download can be
    interrupted.
    """
    return has_tokenizer(folder) and any(folder.glob(WEIGHTS)) and not missing_shards(folder)


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").exists() and not files.lacks_tokenizer(folder)


def missing_shards(folder: Path) -> list[str]:
    return files.missing_shards(file_names(folder), files.read_weight_map(folder / INDEX))


def file_names(folder: Path) -> list[str]:
    """Return the names in a folder, leaving out broken symlinks."""
    return [path.name for path in folder.glob("*") if path.exists()]


def refuse_gguf(name: str, names: Sequence[str]) -> None:
    """Raise if the model `name`, whose files are `names`, is available only as GGUF."""
    suffixes = {Path(file_name).suffix.lower() for file_name in names}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise LaunchError(f"{name} {_GGUF_MESSAGE}")
