"""Taking some rows of a decode step out of the batch, and putting their results back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx


@dataclass
class Selection:
    indices: Sequence[int | None]  # None is a gap: any row may stand there, and its result is lost
    total: int

    @cached_property
    def wanted(self) -> list[int]:
        return [index for index in self.indices if index is not None]

    def take(self, rows: mx.array) -> mx.array:
        return rows if self._index is None else rows[self._index]

    def without_gaps(self, taken: mx.array) -> mx.array:
        return self._filled.take(taken)

    @cached_property
    def _filled(self) -> "Selection":
        places = [place for place, index in enumerate(self.indices) if index is not None]
        return Selection(places, len(self.indices))

    @cached_property
    def _index(self) -> slice | mx.array | None:
        """With as few operations as will do."""
        indices = [index or 0 for index in self.indices]
        first, count = indices[0], len(indices)
        if indices != list(range(first, first + count)):
            return mx.array(indices, mx.uint32)
        return None if count == self.total else slice(first, first + count)


@dataclass
class Partition:
    """Selections that between them have each row once."""

    selections: Sequence[Selection]

    def join(self, results: Sequence[mx.array]) -> mx.array:
        return self._back.take(mx.concatenate(list(results)))

    @cached_property
    def _back(self) -> Selection:
        indices = [index for selection in self.selections for index in selection.indices]
        places = {index: place for place, index in enumerate(indices)}
        return Selection([places[row] for row in range(self.selections[0].total)], len(indices))
