"""Reading a model's folder."""

import fnmatch
import json
import logging
import os
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from launcher.errors import LaunchError

Headers = dict[str, tuple[str, list[int]]]  # each tensor's safetensors dtype and shape

WEIGHTS = "model*.safetensors"  # what mlx-lm loads, whatever the index says
INDEX = "model.safetensors.index.json"

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SAMPLE_BYTES = 256
_SHARD = re.compile(r"(model\D*)(\d+)(-of-(\d{1,6})\.safetensors)")
_OTHER_WEIGHTS = re.compile(
    r"(pytorch_model|consolidated|weights|tf_model|flax_model|model)[^/]*"
    r"\.(bin|pt|pth|npz|h5|msgpack|onnx|safetensors)"
)
_ADAPTER_TENSOR = re.compile(r"\.lora_[ab](\.|$)", re.I)

log = logging.getLogger("launcher")


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LaunchError(f"Cannot read {path}: {error}. Fetch the model again.") from None
    if not isinstance(document, dict):
        raise LaunchError(f"{path} holds no JSON object. Fetch the model again.")
    return document


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def dispensable_json(path: Path) -> dict[str, Any]:
    """A file without which mlx-lm loads the model, also when it is damaged."""
    try:
        return optional_json(path)
    except LaunchError as error:
        log.warning("Warning: %s Until then it is ignored.", error)
        return {}


def read_headers(path: Path) -> Headers:
    with _opened(path) as (_, _, tensors):
        return {key: (each["dtype"], each["shape"]) for key, each in tensors.items()}


def weight_files(folder: Path) -> dict[str, Headers]:
    return without_adapters({p.name: read_headers(p) for p in sorted(folder.glob(WEIGHTS))})


def without_adapters(files: Mapping[str, Headers]) -> dict[str, Headers]:
    return {name: headers for name, headers in files.items() if not _is_adapter(headers)}


def sample_tensors(path: Path) -> Iterator[bytes]:
    """Each tensor's name, type and shape, and a few bytes from its middle."""
    with _opened(path) as (file, start, tensors):
        for key, each in sorted(tensors.items()):
            begin, end = each["data_offsets"]
            size = min(end - begin, _SAMPLE_BYTES)
            middle = os.pread(file.fileno(), size, start + (begin + end - size) // 2)
            yield f"{key} {each['dtype']} {each['shape']}".encode() + middle


def missing_shards(present: Iterable[str], index: Mapping[str, Any]) -> list[str]:
    """The files that the shards' own numbers, or the index, call for and that are not there.

    A converted model often keeps its source's index, so one that names no file here is ignored.
    """
    present = set(present)
    listed = {str(name) for name in dict(index.get("weight_map") or {}).values()}
    wanted = listed if listed & present else set()
    series = {(m[1], len(m[2]), m[3], int(m[4])) for m in map(_SHARD.fullmatch, present) if m}
    for stem, digits, ending, total in series:
        numbered = [f"{stem}{number:0{digits}}{ending}" for number in range(total + 1)]
        wanted.update(numbered[:-1] if numbered[0] in present else numbered[1:])
    return sorted(wanted - present)


def unreadable_weights(names: Collection[str]) -> str | None:
    """A file of weights that mlx-lm does not open, if there is none that it does."""
    if fnmatch.filter(names, WEIGHTS):
        return None
    return min(filter(_OTHER_WEIGHTS.fullmatch, names), default=None)


def end_tokens(folder: Path, generation: Mapping[str, Any]) -> list[int]:
    """Every id that some file gives as the end of a turn, alone or in a list."""
    config = read_json(folder / "config.json")
    sections = (generation, config, config.get("text_config"))
    stated = [each.get("eos_token_id") for each in sections if isinstance(each, dict)]
    tokens = [token for each in stated for token in (each if isinstance(each, list) else [each])]
    return sorted({token for token in tokens if isinstance(token, int) and token >= 0})


def processor_template(folder: Path) -> str | None:
    """The template that models with a vision encoder keep where only their processor looks."""
    if (folder / "chat_template.jinja").exists():
        return None
    template = dispensable_json(folder / "chat_template.json").get("chat_template")
    if template and optional_json(folder / "tokenizer_config.json").get("chat_template"):
        return None
    return template


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, int, dict[str, Any]]]:
    """A safetensors file, where its data begins, and its header."""
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            tensors = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
            tensors.pop("__metadata__", None)
            end = max((each["data_offsets"][1] for each in tensors.values()), default=0)
            if path.stat().st_size < 8 + length + end:
                raise LaunchError(f"{path} is cut short. Fetch it again.")
            yield file, 8 + length, tensors
    except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error):
        fix = "Fetch it again; in a git clone, run `git lfs pull`."
        raise LaunchError(f"{path} is not a safetensors file. {fix}") from None


def _is_adapter(headers: Headers) -> bool:
    """Whether a file holds LoRA matrices and no weights for them to adapt."""
    others = [key for key in headers if not _ADAPTER_TENSOR.search(key)]
    return len(others) < len(headers) and not any(key.endswith(".weight") for key in others)
