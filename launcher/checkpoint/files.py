"""Inspect a model's folder: safetensors headers, shards, tokenizer files and stop tokens."""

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
IMAGE_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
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
MODULES = "modules.json"
# The files of sentence-transformers, which say how a model embeds or reranks.
POOLING_CONFIGS = (
    MODULES,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_LogitScore/config.json",
)
DENSE_WEIGHTS = "model.safetensors"  # in the folder of each dense layer that follows a pooling
POOLING_WEIGHTS = f"*_Dense/{DENSE_WEIGHTS}"
# Every file that can affect a model's output. READMEs, logs and training checkpoints cannot.
MODEL_FILES = (
    WEIGHTS,
    INDEX,
    *CONFIGS,
    GENERATION_CONFIG,
    *VOCABULARIES,
    *TOKENIZER_TEXTS,
    *POOLING_CONFIGS,
    POOLING_WEIGHTS,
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
    """Read a JSON file that the model can do without. A damaged one is ignored, with a warning."""
    try:
        return optional_json(path)
    except LaunchError as error:
        log.warning("Warning: %s Until then it is ignored.", error)
        return {}


def read_headers(path: Path) -> Headers:
    """Return the dtype and shape of each tensor in a safetensors file."""
    with _open_safetensors(path) as (_, _, tensors):
        return {key: (header["dtype"], header["shape"]) for key, header in tensors.items()}


def read_byte_ranges(path: Path) -> dict[str, range]:
    """Return where each tensor's data lies in a safetensors file."""
    with _open_safetensors(path) as (_, start, tensors):
        return {
            key: range(*(start + offset for offset in header["data_offsets"]))
            for key, header in tensors.items()
        }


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
    """Return the tensors to load from each of the files `names`, with no tensor in two files.

    The files that the index lists are the weights. If the index lists none of `names`, it is stale,
    as in many converted models, and all of `names` are used.
    """
    indexed = set(weight_map.values()).intersection(names)
    shards = {name: headers_of(name) for name in sorted(indexed or names)}
    if indexed:
        shards |= _unlisted_shards(shards, sorted(set(names) - indexed), headers_of)
    shards = {name: headers for name, headers in shards.items() if not _is_adapter(headers)}
    return _without_duplicates(model, shards, weight_map)


def _unlisted_shards(
    indexed: Mapping[str, Headers], unlisted: Iterable[str], headers_of: Callable[[str], Headers]
) -> dict[str, Headers]:
    """Return the files that the index does not list, provided that they only add new tensors.

    If any is damaged or repeats an indexed tensor, all are treated as leftovers of an older
    checkpoint, whose other shards may hold the same weights under other names.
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
    """Keep a duplicated tensor only in the file that the index names. Raise if it names none."""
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
    """Yield each tensor's name, dtype and shape, and a few bytes from the middle of its data.

    Data is read from at most `max_samples` tensors. They are chosen by the hash of their names,
    since a fixed stride could miss the same projection in every layer.
    """
    with _open_safetensors(path) as (file, start, tensors):
        sampled = set(sorted(tensors, key=lambda key: zlib.crc32(key.encode()))[:max_samples])
        for key, header in sorted(tensors.items()):
            begin, end = header["data_offsets"]
            size = min(end - begin, _SAMPLE_BYTES) if key in sampled else 0
            middle = os.pread(file.fileno(), size, start + (begin + end - size) // 2)
            yield f"{key} {header['dtype']} {header['shape']}".encode() + middle


def missing_shards(present: Iterable[str], weight_map: Mapping[str, str]) -> list[str]:
    """Return the shards that should exist but do not, by the index or the shards' numbering.

    A converted model often keeps its source's index, so an index that names no present file is
    ignored.
    """
    present = set(present)
    listed = set(weight_map.values())
    if listed & present:  # an unlisted series is a leftover, so its gaps do not count
        return sorted(listed - present)
    expected: set[str] = set()
    matches = filter(None, map(_SHARD.fullmatch, present))
    series = {(match[1], len(match[2]), match[3], int(match[4])) for match in matches}
    for stem, num_digits, ending, total in series:
        numbered = [f"{stem}{number:0{num_digits}}{ending}" for number in range(total + 1)]
        # A series is numbered from 0 or from 1.
        expected.update(numbered[:-1] if numbered[0] in present else numbered[1:])
    return sorted(expected - present)


def unreadable_weights(names: Collection[str]) -> str | None:
    """Return a weights file in a format that mlx-lm cannot load, if there is none that it can."""
    if fnmatch.filter(names, WEIGHTS):
        return None
    return min(filter(_OTHER_WEIGHTS.fullmatch, names), default=None)


def is_classifier(config: Mapping[str, Any]) -> bool:
    """Return whether a config.json describes a model that scores texts, like a cross-encoder."""
    return "ForSequenceClassification" in str(config.get("architectures"))


def pooling_configs(names: Collection[str], config: Mapping[str, Any]) -> list[str]:
    """Return those of a model's files that its plan needs, if it embeds or reranks."""
    if not (MODULES in names or is_classifier(config)):
        return []
    patterns = (*POOLING_CONFIGS, "tokenizer_config.json")  # that one may state the length
    return [name for pattern in patterns for name in fnmatch.filter(names, pattern)]


def has_vocabulary(names: Collection[str]) -> bool:
    return any(fnmatch.filter(names, pattern) for pattern in VOCABULARIES)


def lacks_tokenizer(folder: Path) -> bool:
    """Return whether there is no vocabulary file, although the tokenizer needs one."""
    if has_vocabulary([path.name for path in folder.iterdir() if path.is_file()]):
        return False
    config = optional_json(folder / "tokenizer_config.json")
    return not config.get("auto_map") and config.get("tokenizer_class") not in _BYTE_TOKENIZERS


def end_tokens(folder: Path, generation: Mapping[str, Any]) -> list[int]:
    """Return every EOS token id in config.json and in the generation config."""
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
    """Return a copy of a config in which token ids written as "100" or 100.0 are integers.

    An id that is not a number is an error: ignoring it would let a completion run past its end.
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
def _open_safetensors(path: Path) -> Iterator[tuple[BinaryIO, int, dict[str, Any]]]:
    """Yield an open safetensors file, the offset of its data, and its header by tensor name."""
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            tensors = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
            tensors.pop("__metadata__", None)
            end = max((header["data_offsets"][1] for header in tensors.values()), default=0)
            if path.stat().st_size < 8 + length + end:
                raise LaunchError(f"{path} is cut short. Fetch it again.")
            yield file, 8 + length, tensors
    except OSError as error:
        raise cannot_read(path, error) from None
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        fix = "Fetch it again; in a git clone, run `git lfs pull`."
        raise LaunchError(f"{path} is not a safetensors file. {fix}") from None


def _is_adapter(headers: Headers) -> bool:
    """Return whether a file holds only LoRA matrices, and no base weights."""
    non_lora_keys = [key for key in headers if not _ADAPTER_TENSOR.search(key)]
    return len(non_lora_keys) < len(headers) and not any(
        key.endswith(".weight") for key in non_lora_keys
    )
