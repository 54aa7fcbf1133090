"""Progress on stderr: a bar in a terminal, and a plain line now and then in a log."""

import sys
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

prefix = ContextVar("prefix", default="")  # of each label: it names one model among several


class _Lines:
    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr)

    def flush(self) -> None:
        sys.stderr.flush()


def progress(label: str, total: int, **units: Any) -> "tqdm[Any]":
    label = prefix.get() + label
    if sys.stderr.isatty():
        return tqdm(desc=label, total=total, **units)
    plain: Any = {"file": _Lines(), "bar_format": "{desc}: {percentage:.0f}% after {elapsed}"}
    return tqdm(desc=label, total=total, mininterval=5, **plain)
