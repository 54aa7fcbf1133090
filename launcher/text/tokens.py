"""Comparing runs of token ids."""

from array import array

import numpy as np


def common_prefix(left: "array[int]", right: "array[int]") -> int:
    """Return the length of the common prefix of two int32 arrays."""
    length = min(len(left), len(right))
    if not length or left[0] != right[0]:
        return 0
    differs = np.frombuffer(left, np.int32, length) != np.frombuffer(right, np.int32, length)
    return int(differs.argmax()) if differs.any() else length
