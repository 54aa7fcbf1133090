"""Loading a model's tokenizer and chat template through mlx-lm, without starting MLX."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.checkpoint.files import (
    TOKENIZER_TEXTS,
    dispensable_json,
    lacks_tokenizer,
    with_numeric_token_ids,
)
from launcher.checkpoint.text_files import (
    check_text_files,
    optional_json,
    plain_utf8_folder,
    read_text,
)
from launcher.errors import LaunchError
from launcher.text.mlx_lm_compat import prefer_jinja_template, tokenizer_loader

_NO_VOCABULARY = "it has no tokenizer.json. Copy the tokenizer's files from the model's release."
_BYTE_TOKENS = 256  # a tokenizer of plain bytes needs no file
_BYTE_ORDER_MARK = "\ufeff"

log = logging.getLogger("launcher")


def load_tokenizer(
    folder: Path,
    eos: list[int],
    defaults: dict[str, Any],
    trust_remote_code: bool,
    template_file: Path | None = None,
) -> Any:
    """Load mlx-lm's tokenizer wrapper for a model folder, or raise LaunchError with the cause.

    `template_file` replaces the model's chat template.
    """
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # one prompt at a time needs no pool
    load = tokenizer_loader()
    options: dict[str, Any] = {
        "trust_remote_code": trust_remote_code,
        "model_max_length": sys.maxsize,
    }
    if template_file:
        options["chat_template"] = _read_template(template_file)
    else:
        options |= _template_option(folder)
    overrides = _config_override(folder / "config.json")
    try:
        with plain_utf8_folder(folder, TOKENIZER_TEXTS, overrides) as source:
            tokenizer = load(source, options, eos_token_ids=eos or None, defaults=defaults)
    except Exception as error:  # transformers and tokenizers raise all kinds, plain Exception too
        check_text_files(folder, TOKENIZER_TEXTS)
        cause = " ".join(str(error).split())[:300]
        cause = f"{_NO_VOCABULARY} ({cause})" if lacks_tokenizer(folder) else cause
        raise LaunchError(f"Cannot load the tokenizer in {folder}: {cause}") from None
    # For many models, transformers does not fail when the tokenizer's files are missing. It builds
    # a vocabulary of a few special tokens.
    if lacks_tokenizer(folder) and len(tokenizer.get_vocab()) < _BYTE_TOKENS:
        raise LaunchError(f"Cannot load the tokenizer in {folder}: {_NO_VOCABULARY}")
    if template_file:
        prefer_jinja_template(tokenizer)
    return tokenizer


def _config_override(path: Path) -> dict[str, str]:
    """Return a replacement config.json if its token ids are not integers, as transformers needs."""
    config = optional_json(path)
    text = json.dumps(with_numeric_token_ids(config, path))
    return {} if text == json.dumps(config) else {path.name: text}


def _template_option(folder: Path) -> dict[str, Any]:
    """Return the `chat_template` option for transformers, or none to leave the choice to it.

    The first template that is not blank is used. transformers would take a blank one, and does not
    look in chat_template.json, where models with a vision encoder keep theirs.
    """
    if any(folder.glob("additional_chat_templates/*.jinja")):
        return {}
    option: dict[str, Any] = {}
    for path, template in _templates(folder):
        if isinstance(template, str):
            template = template.lstrip(_BYTE_ORDER_MARK)  # converters copy it into the JSON
            if not template.strip():
                log.warning("Warning: the chat template in %s is empty.", path)
                option = {"chat_template": ""}
                continue
        if template:
            return {"chat_template": template}
    return option


def _read_template(path: Path) -> str:
    return read_text(path).replace("\r\n", "\n")


def _templates(folder: Path) -> Iterator[tuple[Path, Any]]:
    """Yield each file that may hold the chat template, with its template, by precedence."""
    if (path := folder / "chat_template.jinja").exists():
        yield path, _read_template(path)
    path = folder / "tokenizer_config.json"
    yield path, optional_json(path).get("chat_template")
    path = folder / "chat_template.json"
    yield path, dispensable_json(path).get("chat_template")
