"""Gather some rows of a batch, and put their results back in the batch's order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx


@dataclass
class Selection:
    """Some of a batch's `total` rows, in a chosen order."""

    indices: Sequence[int | None]  # None is a gap: any row may fill it, and its result is dropped
    total: int

    @cached_property
    def rows(self) -> list[int]:
        """The selected rows, without the gaps."""
        return [index for index in self.indices if index is not None]

    def take(self, batch: mx.array) -> mx.array:
        """Gather the selected rows along the first axis."""
        return batch if self._index is None else batch[self._index]

    def without_gaps(self, taken: mx.array) -> mx.array:
        """Drop the rows that only fill gaps from a result of `take`."""
        return self._non_gaps.take(taken)

    @cached_property
    def _non_gaps(self) -> "Selection":
        places = [place for place, index in enumerate(self.indices) if index is not None]
        return Selection(places, len(self.indices))

    @cached_property
    def _index(self) -> slice | mx.array | None:
        """The cheapest index that selects the rows: None for the whole batch, or else a slice."""
        indices = [index or 0 for index in self.indices]
        first = indices[0]
        count = len(indices)
        if indices != list(range(first, first + count)):
            return mx.array(indices, mx.uint32)
        return None if count == self.total else slice(first, first + count)


@dataclass
class Partition:
    """Selections that together contain each row of a batch exactly once."""

    selections: Sequence[Selection]

    def join(self, results: Sequence[mx.array]) -> mx.array:
        """Combine one result for each selection into one array, in the batch's order."""
        return self._inverse.take(mx.concatenate(list(results)))

    @cached_property
    def _inverse(self) -> Selection:
        indices = [index for selection in self.selections for index in selection.indices]
        places = {index: place for place, index in enumerate(indices)}
        return Selection([places[row] for row in range(self.selections[0].total)], len(indices))
