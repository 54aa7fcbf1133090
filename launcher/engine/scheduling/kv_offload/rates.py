"""Measure how fast this engine prefills and restores, and choose the faster for a prefix."""

from collections.abc import Sequence

import numpy as np

_MIN_SAVING_SECONDS = 0.05  # for less, a restore is better: it leaves the device to others
_PREFILL_DECAY = 0.99  # the weight that the earlier prefill steps keep at each new one
_RESTORE_DECAY = 0.8  # the same for restores, at each new one and at each that is skipped
# A short restore is mostly overhead, so it says little about one that is this many times longer.
_MAX_EXTRAPOLATION = 8


class TransferRates:
    """Estimates the time of a prefill and of a restore from the recent ones.

    While either is unknown, it chooses the restore. Skipped restores age the measured rate until
    it counts as unknown again, so one slow moment of the disk does not turn restores off for good.
    """

    def __init__(self) -> None:
        # The normal equations for: seconds = a * tokens + b * pairs of a query and a key.
        self._products = np.zeros((2, 2))
        self._moments = np.zeros(2)
        self._restored_bytes = 0.0
        self._restore_seconds = 0.0

    def note_prefill(self, chunks: Sequence[range], seconds: float) -> None:
        """Record a step that prefilled these positions of some sequences."""
        if chunks and seconds > 0:
            work = np.sum([_work(chunk) for chunk in chunks], axis=0)
            self._products = _PREFILL_DECAY * self._products + np.outer(work, work)
            self._moments = _PREFILL_DECAY * self._moments + work * seconds

    def note_restore(self, num_bytes: int, seconds: float) -> None:
        self._restored_bytes = _RESTORE_DECAY * self._restored_bytes + num_bytes
        self._restore_seconds = _RESTORE_DECAY * self._restore_seconds + seconds

    def choose_prefill(self, positions: range, num_bytes: int) -> bool:
        """Return whether to prefill these positions instead of restoring `num_bytes` for them."""
        if not self._moments.any() or num_bytes > _MAX_EXTRAPOLATION * self._restored_bytes:
            return False
        restore_seconds = num_bytes * self._restore_seconds / self._restored_bytes
        if self.prefill_seconds(positions) + _MIN_SAVING_SECONDS > restore_seconds:
            return False
        self.note_restore(0, 0)
        return True

    def prefill_seconds(self, positions: range) -> float:
        """Estimate a prefill's time. Attention makes later positions slower, if steps showed so."""
        coefficients = np.linalg.lstsq(self._products, self._moments, rcond=None)[0]
        if np.linalg.matrix_rank(self._products) < 2 or coefficients.min() < 0:
            coefficients = np.array([self._moments[0] / self._products[0, 0], 0])
        return float(coefficients @ _work(positions))


def _work(positions: range) -> tuple[float, float]:
    """Return the tokens and the query-key pairs of a prefill, in units that keep them alike."""
    mean_context = (positions.start + positions.stop) / 2
    return len(positions), len(positions) * mean_context / 4096
