"""Sharing the request queue among models, so that a flood for one cannot shut the others out."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class QueueShares:
    """Divides a capacity. Half of it is kept in equal parts, one for each model."""

    def __init__(self, capacity: int, model_names: Iterable[str]) -> None:
        self._capacity = capacity
        self._used = dict.fromkeys(model_names, 0)
        self._kept = max(capacity // (2 * len(self._used)), 1)

    def has_room(self, model_name: str, amount: int) -> bool:
        """Return whether a model may take `amount` more.

        Its first request may use the others' parts, since one long prompt can need nearly all.
        """
        free = self._capacity - sum(self._used.values())
        if self._used[model_name]:
            used_by_others = (used for name, used in self._used.items() if name != model_name)
            free -= sum(max(self._kept - used, 0) for used in used_by_others)
        return amount <= free

    @contextmanager
    def hold(self, model_name: str, amount: int) -> Iterator[None]:
        self._used[model_name] += amount
        try:
            yield
        finally:
            self._used[model_name] -= amount
