"""How far each compared layer has been from its plain result."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

TOLERANCE = 0.1  # in norm; rounding to bfloat16 gives about a hundredth, and a fault about 1

Floats = NDArray[np.floating[Any]]


class CheckedOp(NamedTuple):
    key: str  # the setting that turns its fast path off
    name: str
    case: Hashable = None
    routes: bool = False  # it chooses experts, and a tie between two may go either way


class FastPathFailed(Exception):
    def __init__(self, key: str, cause: str) -> None:
        self.key, self.cause = key, cause


class ErrorReport:
    def __init__(self) -> None:
        self._rows: dict[CheckedOp, list[Floats]] = defaultdict(list)

    def add(self, subject: CheckedOp, actual: Floats, expected: Floats) -> None:
        """Where the plain result is not finite, the fast path is not to blame."""
        with np.errstate(all="ignore"):
            squares = [np.square(x).sum(-1).ravel() for x in (actual - expected, expected)]
        self._rows[subject].append(np.stack(squares)[:, np.isfinite(squares[1])])

    def check(self) -> None:
        for subject, rows in self._rows.items():
            if (error := _error(np.concatenate(rows, axis=1), subject.routes)) > TOLERANCE:
                cause = f"{subject.name} differs from the plain result by {min(error, 9.99):.0%}"
                raise FastPathFailed(subject.key, cause)


@contextmanager
def attribute_failure(subject: CheckedOp) -> Iterator[None]:
    """Around a fast path's launch, which fails if its kernel does not compile or suit the GPU."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise FastPathFailed(subject.key, f"{subject.name} failed ({cause})") from None


def to_host(array: mx.array) -> Floats:
    """By way of a copy: on CUDA, an array that the host reads moves for good."""
    return np.array(array.astype(mx.float32) * 1)


def _error(rows: Floats, routes: bool) -> float:
    distances, sizes = np.nan_to_num(rows.astype(np.float64), nan=1e30, posinf=1e30)
    if routes and len(sizes):
        return float(np.sqrt(np.sort(distances / (sizes + 1e-30))[len(sizes) // 4]))
    return float(np.sqrt(distances.sum() / (sizes.sum() + 1e-30)))
