"""Mask secrets in settings text and values before they are printed."""

import re
from collections.abc import Iterable
from typing import Any

MASK = "********"

_SECRET_NAME = re.compile(r"(^|[._-])(api)?(key|token|secret|password)$", re.IGNORECASE)
_TOML_VALUE = "|".join(
    (
        r'"""(?:\\.|[^\\])*?"{3,5}',
        r"'''.*?'{3,5}",
        r'"(?:\\.|[^"\\\n])*"',
        r"'[^'\n]*'",
        r"[^\s,}]+",
    )
)
_KEY_ASSIGNMENT = re.compile(
    rf"""(key[ "']*[ \t]*=[ \t]*)(?:{_TOML_VALUE})""", re.IGNORECASE | re.DOTALL
)


def is_secret_name(name: str) -> bool:
    """Return whether a variable or key is named like a secret, even another program's."""
    return bool(_SECRET_NAME.search(name.strip()))


def mask_text(text: str, secrets: Iterable[str]) -> str:
    """Mask each `...key = VALUE` in TOML text or its comments, and any copy of `secrets`."""
    text = _KEY_ASSIGNMENT.sub(rf'\1"{MASK}"', text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", MASK, text)
    return text


def mask_value(value: Any) -> Any:
    """Mask the secrets in nested tables and lists.

    A secret gets there by mistake: a key written below [[cluster.nodes]] becomes part of that node.
    """
    if isinstance(value, list):
        return [mask_value(item) for item in value]
    if isinstance(value, dict):
        return {
            name: MASK if is_secret_name(str(name)) else mask_value(item)
            for name, item in value.items()
        }
    return value
