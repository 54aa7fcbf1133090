"""The text package's ties to the insides of mlx-lm and transformers. Check them on an upgrade.

No other module in `launcher.text` imports `mlx_lm`. The HTTP server uses this one, so nothing here
may start MLX: on CUDA that would open a second context inside the budget.
"""

import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from launcher.ipc.lazy_imports import defer_package


def tokenizer_loader() -> Callable[..., Any]:
    """Return mlx-lm's function that loads a model's tokenizer as a `TokenizerWrapper`."""
    load: Callable[..., Any] = _tokenizer_utils().load
    return load


def byte_decoder() -> dict[str, int]:
    """Return the byte that each character of a byte-level BPE token stands for."""
    table: dict[str, int] = _tokenizer_utils()._byte_decoder()
    return table


def chat_template_parameters(tokenizer: Any) -> set[str]:
    """Return the parameter names of transformers' `apply_chat_template`.

    mlx-lm's wrapper hides them behind `**kwargs`, so they are read from the wrapped tokenizer.
    """
    return set(inspect.signature(tokenizer._tokenizer.apply_chat_template).parameters)


def prefer_jinja_template(tokenizer: Any) -> None:
    """Drop the Python function with which mlx-lm replaces some models' Jinja chat templates."""
    tokenizer._chat_template = None


def _tokenizer_utils() -> ModuleType:
    """Import `mlx_lm.tokenizer_utils`, which does not import MLX, though its package does."""
    defer_package("mlx_lm")
    return importlib.import_module("mlx_lm.tokenizer_utils")
