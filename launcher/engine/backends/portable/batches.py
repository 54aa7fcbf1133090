"""The rows of a decode step, in batches that each take one call of attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx
import numpy as np

from launcher.engine.backends.portable.slab_layout import Slab, Span
from launcher.engine.model.selection import Selection


@dataclass(eq=False)
class SlabWrites:
    """One token for each of some lanes of a slab."""

    slab: Slab
    spans: list[Span]
    _indices: dict[int, tuple[mx.array, ...]] = field(default_factory=dict)

    def apply(self, held: Sequence[mx.array], parts: Sequence[mx.array]) -> None:
        for array, new in zip(held, parts, strict=True):
            array[self._block or self._scattered(array.shape[1])] = new

    @cached_property
    def _block(self) -> tuple[slice, ...] | None:
        slab, lane, start, stop = self.spans[0]
        if self.spans != [Span(slab, lane + n, start, stop) for n in range(len(self.spans))]:
            return None
        return slice(lane, lane + len(self.spans)), slice(None), slice(start, stop)

    def _scattered(self, heads: int) -> tuple[mx.array, ...]:
        """At full size, so that no layer has to broadcast them, and in one upload."""
        if heads not in self._indices:
            lanes, tokens = np.array([(s.lane, s.start) for s in self.spans]).T[..., None, None]
            axes = np.broadcast_arrays(lanes, np.arange(heads)[:, None], tokens)
            self._indices[heads] = tuple(mx.split(mx.array(np.concatenate(axes), mx.uint32), 3))
        return self._indices[heads]


class AttentionBatch:
    """Rows that read the same `prefix`, and then each its own lane of one slab."""

    def __init__(self, prefix: Sequence[Span], own: dict[int, list[Span]], total: int) -> None:
        self.prefix, self.slab = prefix, next(iter(own.values()))[0].slab
        rows = {spans[0].lane: row for row, spans in own.items()}
        self.writes = SlabWrites(self.slab, [_last_token(own[rows[lane]]) for lane in sorted(rows)])
        self._spans = [span for spans in own.values() for span in spans]
        self._lanes = range(min(rows), max(rows) + 1)
        self._tokens = range(min(s.start for s in self._spans), max(s.stop for s in self._spans))
        # A lane between them that no row of the batch uses is computed too, and then dropped.
        self.rows = Selection([rows.get(lane) for lane in self._lanes], total)

    @cached_property
    def key(self) -> list[tuple[int, ...]]:
        return [(span.lane, span.start, span.stop) for span in self._spans]

    def read(self, held: Sequence[mx.array]) -> list[mx.array]:
        lanes, tokens = self._lanes, self._tokens
        return [part[lanes.start : lanes.stop, :, tokens.start : tokens.stop] for part in held]

    @cached_property
    def mask(self) -> mx.array | None:
        """Over the prefix and the lanes. With none, attention may have a faster kernel."""
        spans, lanes, tokens = self._spans, self._lanes, self._tokens
        if sum(span.stop - span.start for span in spans) == len(tokens) * len(self.rows.wanted):
            return None
        shared = sum(span.stop - span.start for span in self.prefix)
        seen, shift = np.zeros((len(lanes), shared + len(tokens)), bool), shared - tokens.start
        seen[:, :shared] = True
        for _, lane, start, stop in spans:
            seen[lane - lanes.start, start + shift : stop + shift] = True
        seen[[row is None for row in self.rows.indices], 0] = True
        return mx.array(seen[:, None, None])


def _last_token(spans: list[Span]) -> Span:
    return spans[-1]._replace(start=spans[-1].stop - 1)


def batches_of(reads: Mapping[int, list[Span]], total: int) -> list[AttentionBatch]:
    """`reads` has what some of `total` rows attend to. A row's last span is its new token's."""
    groups: dict[tuple[tuple[Span, ...], Slab, int], dict[int, list[Span]]] = {}
    tenants: dict[tuple[Slab, int], int] = {}
    for row, spans in reads.items():
        home = spans[-1][:2]
        tenants[home] = turn = tenants.get(home, -1) + 1  # two windows may end in one lane
        prefix = tuple(span for span in spans if span[:2] != home)
        groups.setdefault((prefix, home[0], turn), {})[row] = [s for s in spans if s[:2] == home]
    return [AttentionBatch(prefix, own, total) for (prefix, _, _), own in groups.items()]
