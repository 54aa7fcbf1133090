"""Hiding secrets in settings text and values that are about to be printed."""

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
    """Tell whether a variable or a key is named like a secret, whoever it belongs to."""
    return bool(_SECRET_NAME.search(name.strip()))


def mask_text(text: str, secrets: Iterable[str]) -> str:
    """Mask each value given to a key in TOML text, in comments too, and any copy of `secrets`."""
    text = _KEY_ASSIGNMENT.sub(rf'\1"{MASK}"', text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", MASK, text)
    return text


def mask_value(value: Any) -> Any:
    """Mask the secrets in nested tables: a key written below [[cluster.nodes]] lands in one."""
    if isinstance(value, list):
        return [mask_value(item) for item in value]
    if isinstance(value, dict):
        return {
            name: MASK if is_secret_name(str(name)) else mask_value(item)
            for name, item in value.items()
        }
    return value
