"""Collect how far each checked operation is from its reference result."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

TOLERANCE = 0.1  # relative error; rounding to bfloat16 gives about 0.01, and a fault about 1

Floats = NDArray[np.floating[Any]]


class CheckedOp(NamedTuple):
    """An operation of a fast path that the start-up check compares with a reference."""

    key: str  # the setting that turns its fast path off
    name: str
    case: Hashable = None  # keeps apart the errors of different runs of one operation
    routes: bool = False  # it chooses experts, and a tie between two may go either way


class FastPathFailed(Exception):
    """A fast path gave a wrong result or could not run. `key` is the setting that turns it off."""

    def __init__(self, key: str, cause: str) -> None:
        self.key = key
        self.cause = cause


class ErrorReport:
    """The squared errors of each checked operation, row by row."""

    def __init__(self) -> None:
        self._squares: dict[CheckedOp, list[Floats]] = defaultdict(list)

    def add(self, op: CheckedOp, actual: Floats, expected: Floats) -> None:
        """Record one result. Skip rows whose reference is not finite: no kernel is to blame."""
        with np.errstate(all="ignore"):
            squares = [np.square(x).sum(-1).ravel() for x in (actual - expected, expected)]
        self._squares[op].append(np.stack(squares)[:, np.isfinite(squares[1])])

    def clear(self) -> None:
        self._squares.clear()

    def check(self) -> None:
        """Raise FastPathFailed for the first operation whose error exceeds the tolerance."""
        for op, squares in self._squares.items():
            error = _relative_error(np.concatenate(squares, axis=1), op.routes)
            if error > TOLERANCE:
                cause = f"{op.name} differs from the plain result by {min(error, 9.99):.0%}"
                raise FastPathFailed(op.key, cause)


@contextmanager
def attribute_failure(op: CheckedOp) -> Iterator[None]:
    """Blame `op` for a RuntimeError, as when its kernel does not compile or suit the GPU."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise FastPathFailed(op.key, f"{op.name} failed ({cause})") from None


def to_host(array: mx.array) -> Floats:
    """Read an array through a copy. On CUDA, an array that the host reads is moved for good."""
    return np.array(array.astype(mx.float32) * 1)


def _relative_error(squares: Floats, routes: bool) -> float:
    """Return the relative error in norm, from each row's squared error and squared reference.

    For an operation that routes, return the rows' lower quartile, so that ties do not count.
    """
    distances, sizes = np.nan_to_num(squares.astype(np.float64), nan=1e30, posinf=1e30)
    if routes and len(sizes):
        return float(np.sqrt(np.sort(distances / (sizes + 1e-30))[len(sizes) // 4]))
    return float(np.sqrt(distances.sum() / (sizes.sum() + 1e-30)))
