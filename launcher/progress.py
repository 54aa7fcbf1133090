"""Show progress on stderr: a bar in a terminal, or occasional plain lines in a log."""

import sys
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

prefix = ContextVar("prefix", default="")  # put before each label, to name one of several models


class _LineWriter:
    """A file for tqdm that prints each update on a new line, instead of redrawing one line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr)

    def flush(self) -> None:
        sys.stderr.flush()


def progress(label: str, total: int, **units: Any) -> "tqdm[Any]":
    """Return a progress bar. `units` are tqdm's options, and apply only in a terminal."""
    label = prefix.get() + label
    if sys.stderr.isatty():
        return tqdm(desc=label, total=total, **units)
    plain: Any = {"file": _LineWriter(), "bar_format": "{desc}: {percentage:.0f}% after {elapsed}"}
    return tqdm(desc=label, total=total, mininterval=5, **plain)
