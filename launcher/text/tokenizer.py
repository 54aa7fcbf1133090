"""mlx-lm's tokenizer, chat templates and tool parsers, without MLX."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from launcher.checkpoint.files import processor_template
from launcher.errors import LaunchError

_VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "*vocab*")
_NO_VOCABULARY = "it has no tokenizer.json. Copy the tokenizer's files from the model's release."
_BYTE_TOKENS = 256  # a tokenizer of plain bytes needs no file


def load_tokenizer(folder: Path, eos: list[int], defaults: dict[str, Any], trust: bool) -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # one prompt at a time needs no pool
    _defer_package("mlx_lm")
    load = importlib.import_module("mlx_lm.tokenizer_utils").load
    options: dict[str, Any] = {"trust_remote_code": trust, "model_max_length": sys.maxsize}
    if template := processor_template(folder):
        options["chat_template"] = template
    try:
        tokenizer = load(folder, options, eos_token_ids=eos or None, defaults=defaults)
    except Exception as error:  # transformers and tokenizers raise all kinds, plain Exception too
        cause = " ".join(str(error).split())[:300]
        cause = cause if _has_vocabulary(folder) else f"{_NO_VOCABULARY} ({cause})"
        raise LaunchError(f"Cannot load the tokenizer in {folder}: {cause}") from None
    # For many models, transformers makes do with a vocabulary of a few special tokens.
    if not _has_vocabulary(folder) and len(tokenizer.get_vocab()) < _BYTE_TOKENS:
        raise LaunchError(f"Cannot load the tokenizer in {folder}: {_NO_VOCABULARY}")
    return tokenizer


def _has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def _defer_package(name: str) -> None:
    """Make a package's modules importable, and run its `__init__` only when that is needed.

    mlx-lm's imports MLX, which on CUDA would open a second context inside the budget.
    """
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    if spec and (loader := spec.loader):
        package = sys.modules[name] = importlib.util.module_from_spec(spec)

        def finish(attribute: str) -> Any:
            if attribute.startswith("__") and attribute not in ("__all__", "__version__"):
                raise AttributeError(attribute)
            del vars(package)["__getattr__"]
            loader.exec_module(package)
            return getattr(package, attribute)

        vars(package)["__getattr__"] = finish
