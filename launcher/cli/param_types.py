"""Parse the option values of `bench`, `tune` and `soak`. click uses these functions as types."""

import re
from typing import Any

import click

from launcher.settings.declarations import DECLARATIONS
from launcher.settings.sizes import parse_size
from launcher.tuning.workloads import WORKLOADS

MAX_CLIENTS = 1024
_SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def duration(text: Any) -> float:
    """Parse a duration such as 90, 5m or 1h into seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(s|m|min|h)?", str(text).strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a duration. Use seconds, or 5m or 1h.")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def counts(text: Any) -> list[int]:
    """Parse comma-separated client counts, dropping duplicates."""
    words = [word.strip() for word in str(text).split(",")]
    if not all(word.isdecimal() and 1 <= int(word) <= MAX_CLIENTS for word in words):
        raise ValueError(f"{text!r} is not a list of numbers from 1 to {MAX_CLIENTS}. Use 1,4,32.")
    return list(dict.fromkeys(map(int, words)))


def workload(text: Any) -> tuple[str, list[int] | None]:
    """Parse NAME or NAME:N,N into a workload's name and its client counts, if any."""
    name, _, clients = str(text).lower().partition(":")
    if name not in WORKLOADS:
        raise ValueError(f"{name!r} is not a workload. Use {', '.join(WORKLOADS)}.")
    return name, counts(clients) if clients else None


def sampling(text: Any) -> dict[str, float]:
    """Parse NAME=NUMBER,NAME=NUMBER into the sampling fields of a completion request."""
    fields = {}
    for pair in str(text).split(","):
        name, _, number = (part.strip() for part in pair.partition("="))
        if name not in _SAMPLING_FIELDS:
            raise ValueError(f"{name!r} is no sampling field. Use {', '.join(_SAMPLING_FIELDS)}.")
        if not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", number):
            raise ValueError(f"{name} needs a number, as in temperature=1,top_k=20.")
        fields[name] = float(number) if "." in number else int(number)
    return fields


def size_range(text: Any) -> tuple[int, int]:
    """Parse a range such as 2GiB..8GiB into bytes."""
    try:
        low, high = map(parse_size, str(text).split(".."))
    except ValueError:
        raise ValueError(f"{text!r} is not a range of sizes. Use 2GiB..8GiB.") from None
    if low > high or 0 < low < 2**20 or high < 2**20:
        raise ValueError(f"{text!r} needs a unit on each size, and the smaller first: 2GiB..8GiB.")
    return low, high


def sweep(text: Any) -> tuple[str, list[str]]:
    """Parse KEY=A,B,C into a dotted key and raw values.

    KEY may also be a key's last part or a flag.
    """
    name, _, values = str(text).partition("=")
    if not values:
        raise ValueError(f"{text!r} names no values. Use batch.parallel=1,2,4.")
    word = name.strip().lstrip("-").replace("-", "_").lower()
    keys = [
        key
        for key, declaration in DECLARATIONS.items()
        if word in (key, key.partition(".")[2], declaration.flag[2:].replace("-", "_"))
    ]
    key = keys[0] if len(keys) == 1 else word
    unsweepable = ("server.", "cluster.key", "model.name", "model.draft")
    if key.startswith(unsweepable) and key != "model.draft_tokens":
        raise click.BadParameter(f"{key} cannot be swept. Sweep a setting of the engine.")
    return key, values.split(",")
