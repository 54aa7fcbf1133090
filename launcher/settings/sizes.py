"""Parse and format byte sizes."""

import math
import re
from fractions import Fraction

KIB = 2**10
MIB = 2**20
GIB = 2**30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(ib|i|b)?|b)?", re.ASCII)


def parse_size(text: str) -> int:
    """Parse a size into bytes, rounding up.

    `GiB` and a bare `G` are 2^30, `GB` is 10^9, and a plain number is bytes.
    """
    match = _SIZE.fullmatch(" ".join(text.lower().split()))
    if not match:
        raise ValueError("it is not a size")
    number, prefix, suffix = match.groups()
    if not prefix and Fraction(number).denominator != 1:
        raise ValueError("a size without a unit is a whole number of bytes")
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return math.ceil(Fraction(number) * (1000 if suffix == "b" else 1024) ** power)


def format_size(size_bytes: int) -> str:
    for unit, name, digits in ((GIB, "GiB", 2), (MIB, "MiB", 1), (KIB, "KiB", 0)):
        if abs(size_bytes) >= unit:
            return f"{size_bytes / unit:,.{digits}f} {name}"
    return f"{size_bytes} B"
