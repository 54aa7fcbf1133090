"""Group the sequences of a decode step into batches that each take one attention call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx
import numpy as np

from launcher.engine.backends.portable.slab_layout import Slab, Span
from launcher.engine.model.selection import Selection


@dataclass(eq=False)
class SlabWrites:
    """The places in one slab where several sequences each write one token."""

    slab: Slab
    spans: list[Span]
    _indices: dict[int, tuple[mx.array, ...]] = field(default_factory=dict)

    def apply(self, slab_arrays: Sequence[mx.array], parts: Sequence[mx.array]) -> None:
        """Write the new tokens' `parts` into one layer's arrays of the slab."""
        for array, new in zip(slab_arrays, parts, strict=True):
            array[self._slices or self._scatter_indices(array.shape[1])] = new

    @cached_property
    def _slices(self) -> tuple[slice, ...] | None:
        """The writes as plain slices, if they are at one position of adjacent lanes."""
        slab, lane, start, stop = self.spans[0]
        if self.spans != [
            Span(slab, lane + offset, start, stop) for offset in range(len(self.spans))
        ]:
            return None
        return slice(lane, lane + len(self.spans)), slice(None), slice(start, stop)

    def _scatter_indices(self, num_heads: int) -> tuple[mx.array, ...]:
        """Return full-size indices, made in one upload, so that no layer has to broadcast them."""
        if num_heads not in self._indices:
            lanes, tokens = np.array([(span.lane, span.start) for span in self.spans]).T[
                ..., None, None
            ]
            axes = np.broadcast_arrays(lanes, np.arange(num_heads)[:, None], tokens)
            self._indices[num_heads] = tuple(mx.split(mx.array(np.concatenate(axes), mx.uint32), 3))
        return self._indices[num_heads]


class AttentionBatch:
    """Sequences that attend to the same `prefix`, and then each to its own lane of one slab.

    `lane_spans` has each one's spans in that lane, by its row among the pass's `total` rows.
    """

    def __init__(
        self, prefix: Sequence[Span], lane_spans: dict[int, list[Span]], total: int
    ) -> None:
        self.prefix = prefix
        self.slab = next(iter(lane_spans.values()))[0].slab
        rows = {spans[0].lane: row for row, spans in lane_spans.items()}
        self.writes = SlabWrites(
            self.slab, [_last_token(lane_spans[rows[lane]]) for lane in sorted(rows)]
        )
        self._spans = [span for spans in lane_spans.values() for span in spans]
        self._lanes = range(min(rows), max(rows) + 1)
        self._tokens = range(
            min(span.start for span in self._spans), max(span.stop for span in self._spans)
        )
        # An unused lane between the batch's lanes is computed too, and its result is dropped.
        self.selection = Selection([rows.get(lane) for lane in self._lanes], total)

    @cached_property
    def key(self) -> list[tuple[int, ...]]:
        """A value that is equal for batches with the same lanes and the same mask."""
        return [(span.lane, span.start, span.stop) for span in self._spans]

    def read(self, slab_arrays: Sequence[mx.array]) -> list[mx.array]:
        """Slice the batch's lanes and tokens out of one layer's arrays of the slab."""
        lanes = self._lanes
        tokens = self._tokens
        return [
            part[lanes.start : lanes.stop, :, tokens.start : tokens.stop] for part in slab_arrays
        ]

    @cached_property
    def mask(self) -> mx.array | None:
        """The mask over the prefix and the lanes. None, if possible, allows a faster kernel."""
        spans = self._spans
        lanes = self._lanes
        tokens = self._tokens
        if sum(span.stop - span.start for span in spans) == len(tokens) * len(self.selection.rows):
            return None
        prefix_len = sum(span.stop - span.start for span in self.prefix)
        visible = np.zeros((len(lanes), prefix_len + len(tokens)), bool)
        shift = prefix_len - tokens.start
        visible[:, :prefix_len] = True
        for _, lane, start, stop in spans:
            visible[lane - lanes.start, start + shift : stop + shift] = True
        # A gap attends to one key, so that its softmax is defined.
        visible[[row is None for row in self.selection.indices], 0] = True
        return mx.array(visible[:, None, None])


def _last_token(spans: list[Span]) -> Span:
    return spans[-1]._replace(start=spans[-1].stop - 1)


def batches_of(reads: Mapping[int, list[Span]], total: int) -> list[AttentionBatch]:
    """Group sequences by the prefix that they share and the slab that they write to.

    `reads` has the spans that some of the pass's `total` rows attend to. The last span of each
    contains its new token.
    """
    groups: dict[tuple[tuple[Span, ...], Slab, int], dict[int, list[Span]]] = {}
    last_turns: dict[tuple[Slab, int], int] = {}
    for row, spans in reads.items():
        slab_and_lane = spans[-1][:2]
        # Two sliding windows may end in one lane, and must then go in different batches.
        turn = last_turns.get(slab_and_lane, -1) + 1
        last_turns[slab_and_lane] = turn
        prefix = tuple(span for span in spans if span[:2] != slab_and_lane)
        groups.setdefault((prefix, slab_and_lane[0], turn), {})[row] = [
            span for span in spans if span[:2] == slab_and_lane
        ]
    return [
        AttentionBatch(prefix, lane_spans, total) for (prefix, _, _), lane_spans in groups.items()
    ]
