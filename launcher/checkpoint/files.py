"""Reading a model's folder."""

import fnmatch
import json
import logging
import os
import re
import struct
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import TypeAdapter, ValidationError

from launcher.checkpoint.text_files import cannot_read, optional_json, read_json
from launcher.errors import LaunchError

Headers = dict[str, tuple[str, list[int]]]  # each tensor's safetensors dtype and shape

WEIGHTS = "model*.safetensors"  # the names that mlx-lm loads
INDEX = "model.safetensors.index.json"
CONFIGS = ("config.json", "hf_quant_config.json")
GENERATION_CONFIG = "generation_config.json"
VOCABULARIES = ("tokenizer.json", "tekken.json", "*.model", "*.tiktoken", "*vocab*")
TOKENIZER_TEXTS = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.tiktoken",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# All that can change a model's answers. Notes, logs and training checkpoints are not among them.
MODEL_FILES = (
    WEIGHTS,
    INDEX,
    *CONFIGS,
    GENERATION_CONFIG,
    *VOCABULARIES,
    *TOKENIZER_TEXTS,
    "chat_template.json",
    "*.py",
)
ADAPTER_FILES = ("adapter_config.json", "adapters.safetensors")

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SAMPLE_BYTES = 256
_SHARD = re.compile(r"(model\D*)(\d+)(-of-(\d{1,6})\.safetensors)")
_OTHER_WEIGHTS = re.compile(
    r"(pytorch_model|consolidated|weights|tf_model|flax_model|model)[^/]*"
    r"\.(bin|pt|pth|npz|h5|msgpack|onnx|safetensors)"
)
_BYTE_TOKENIZERS = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")
_TEXT_SECTIONS = ("text_config", "llm_config")
_TOKEN_IDS: TypeAdapter[Any] = TypeAdapter(int | list[int | None] | None)
_ADAPTER_TENSOR = re.compile(r"\.lora_[ab](\.|$)", re.I)

log = logging.getLogger("launcher")


def dispensable_json(path: Path) -> dict[str, Any]:
    """Read a file that the model can do without. A damaged one is ignored, with a warning."""
    try:
        return optional_json(path)
    except LaunchError as error:
        log.warning("Warning: %s Until then it is ignored.", error)
        return {}


def read_headers(path: Path) -> Headers:
    with _opened(path) as (_, _, tensors):
        return {key: (each["dtype"], each["shape"]) for key, each in tensors.items()}


def read_weight_map(path: Path) -> dict[str, str]:
    """Return the file that an index names for each tensor. A damaged index counts as none."""
    try:
        weight_map = optional_json(path).get("weight_map")
    except LaunchError:  # mlx-lm never opens it
        return {}
    if not isinstance(weight_map, dict):
        return {}
    return {key: str(name) for key, name in weight_map.items()}


def weight_files(folder: Path) -> dict[str, Headers]:
    """Return the tensors to load from each file in the folder."""
    names = [path.name for path in folder.glob(WEIGHTS)]
    weight_map = read_weight_map(folder / INDEX)
    return choose_weights(str(folder), names, weight_map, lambda name: read_headers(folder / name))


def choose_weights(
    model: str,
    names: Collection[str],
    weight_map: Mapping[str, str],
    headers_of: Callable[[str], Headers],
) -> dict[str, Headers]:
    """Choose the tensors to load from each of these files, so that no tensor comes from two.

    The files that the index lists are the weights. An index that lists none of them is stale, as
    in many converted models, and then all of them are.
    """
    indexed = set(weight_map.values()).intersection(names)
    shards = {name: headers_of(name) for name in sorted(indexed or names)}
    if indexed:
        shards |= _additions(shards, sorted(set(names) - indexed), headers_of)
    shards = {name: headers for name, headers in shards.items() if not _is_adapter(headers)}
    return _without_duplicates(model, shards, weight_map)


def _additions(
    indexed: Mapping[str, Headers], unlisted: Iterable[str], headers_of: Callable[[str], Headers]
) -> dict[str, Headers]:
    """Return the files that the index leaves out, if they only add tensors to it.

    If one repeats an indexed tensor or is damaged, they are taken for leftovers, all of them: an
    older set's other shards may hold the same weights under other names.
    """
    try:
        additions = {name: headers_of(name) for name in unlisted}
    except LaunchError:
        return {}
    keys = {key for headers in indexed.values() for key in headers}
    return additions if all(map(keys.isdisjoint, additions.values())) else {}


def _without_duplicates(
    model: str, shards: Mapping[str, Headers], weight_map: Mapping[str, str]
) -> dict[str, Headers]:
    """Keep a tensor that is in several files only where the index has it, or refuse the model."""
    holders: dict[str, list[str]] = defaultdict(list)
    for name, headers in shards.items():
        for key in headers:
            holders[key].append(name)
    for key, names in holders.items():
        if len(names) > 1 and weight_map.get(key) not in names:
            raise LaunchError(
                f"{model} has the tensor {key} in both {names[0]} and {names[1]}, and no index "
                "says which to use. Move the file that does not belong out of the folder."
            )
    return {
        name: {
            key: header
            for key, header in headers.items()
            if len(holders[key]) == 1 or weight_map[key] == name
        }
        for name, headers in shards.items()
    }


def sample_tensors(path: Path, max_samples: int = sys.maxsize) -> Iterator[bytes]:
    """Yield each tensor's name, type and shape, and a few bytes from its middle.

    In a file of more than `max_samples` tensors, only so many are read from: those whose names hash
    lowest, since a fixed stride could miss one projection in every layer.
    """
    with _opened(path) as (file, start, tensors):
        sampled = set(sorted(tensors, key=lambda key: zlib.crc32(key.encode()))[:max_samples])
        for key, header in sorted(tensors.items()):
            begin, end = header["data_offsets"]
            size = min(end - begin, _SAMPLE_BYTES) if key in sampled else 0
            middle = os.pread(file.fileno(), size, start + (begin + end - size) // 2)
            yield f"{key} {header['dtype']} {header['shape']}".encode() + middle


def missing_shards(present: Iterable[str], weight_map: Mapping[str, str]) -> list[str]:
    """The files that the shards' own numbers, or the index, call for and that are not there.

    A converted model often keeps its source's index, so one that names no file here is ignored.
    """
    present = set(present)
    listed = set(weight_map.values())
    if listed & present:  # an unlisted series is a leftover, so its gaps do not count
        return sorted(listed - present)
    wanted: set[str] = set()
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


def has_vocabulary(names: Collection[str]) -> bool:
    return any(fnmatch.filter(names, pattern) for pattern in VOCABULARIES)


def lacks_tokenizer(folder: Path) -> bool:
    """Tell whether there is no vocabulary, and no tokenizer that works without such a file."""
    if has_vocabulary([path.name for path in folder.iterdir() if path.is_file()]):
        return False
    config = optional_json(folder / "tokenizer_config.json")
    return not config.get("auto_map") and config.get("tokenizer_class") not in _BYTE_TOKENIZERS


def end_tokens(folder: Path, generation: Mapping[str, Any]) -> list[int]:
    """Return every id that some file gives as the end of a turn, alone or in a list."""
    config = with_numeric_token_ids(read_json(folder / "config.json"), folder / "config.json")
    ending = {"eos_token_id": generation.get("eos_token_id")}
    sections = (
        with_numeric_token_ids(ending, folder / GENERATION_CONFIG),
        config,
        *(config.get(name) for name in _TEXT_SECTIONS),
    )
    stated = [section.get("eos_token_id") for section in sections if isinstance(section, dict)]
    tokens = [token for ids in stated for token in (ids if isinstance(ids, list) else [ids])]
    return sorted({token for token in tokens if token is not None and token >= 0})


def with_numeric_token_ids(config: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return a copy of a config in which ids written as "100" or 100.0 are integers.

    An id that is no number is an error, since an answer would run on past its end.
    """
    result = dict(config)
    for key, value in config.items():
        if key in _TEXT_SECTIONS and isinstance(value, dict):
            result[key] = with_numeric_token_ids(value, path)
        elif key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            try:
                result[key] = None if isinstance(value, bool) else _TOKEN_IDS.validate_python(value)
            except ValidationError:
                raise LaunchError(
                    f"{key} in {path} is {json.dumps(value)[:80]}. Use a token's number, or a "
                    "list of them."
                ) from None
    return result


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
    except OSError as error:
        raise cannot_read(path, error) from None
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        fix = "Fetch it again; in a git clone, run `git lfs pull`."
        raise LaunchError(f"{path} is not a safetensors file. {fix}") from None


def _is_adapter(headers: Headers) -> bool:
    """Whether a file holds LoRA matrices and no weights for them to adapt."""
    others = [key for key in headers if not _ADAPTER_TENSOR.search(key)]
    return len(others) < len(headers) and not any(key.endswith(".weight") for key in others)
