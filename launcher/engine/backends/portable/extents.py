"""Keeping a sequence's pages side by side, since stock attention reads one array.

An extent is one array for each layer and part, `[1, heads, tokens, size]`, that holds consecutive
pages. Each page is in exactly one, so extents take no more than the scheduler counts. They are
rebuilt when pages come or go, one layer at a time, which bounds the copy.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.model.layers import Heads
from launcher.engine.protocol.step import GONE
from launcher.planning.shape import PAGE_TOKENS


@dataclass(eq=False)
class Extent:
    pages: tuple[int, ...]
    layers: list[list[mx.array]] = field(default_factory=list)


class Span(NamedTuple):
    """Consecutive tokens of an extent."""

    extent: Extent
    start: int
    stop: int

    def read(self, layer: int) -> list[mx.array]:
        return [part[:, :, self.start : self.stop] for part in self.extent.layers[layer]]

    def write(self, layer: int, parts: Sequence[mx.array]) -> None:
        for held, new in zip(self.extent.layers[layer], parts, strict=True):
            held[:, :, self.start : self.stop] = new


class Extents:
    def __init__(self, layers: int, parts: Sequence[Heads]) -> None:
        self.layers, self._parts = layers, parts
        self._places: dict[int, tuple[Extent, int]] = {}  # each page's extent, and its index there

    def spans(self, pages: Sequence[int], start: int, stop: int) -> list[Span]:
        """Where a sequence's tokens from `start` to `stop` are."""
        spans = []
        while start < stop:
            first, within = divmod(start, PAGE_TOKENS)
            extent, index = self._places[pages[first]]
            run = _matching(extent.pages[index:], pages[first:])
            count = min(run * PAGE_TOKENS - within, stop - start)
            begin = index * PAGE_TOKENS + within
            spans.append(Span(extent, begin, begin + count))
            start += count
        return spans

    def hold(self, pages: Sequence[int]) -> None:
        """Add the new pages at a sequence's end, and gather the earlier ones beside them.

        Pages stay where they are if taking them would mean copying more of someone else's.
        """
        new = [page for page in pages if page != GONE and page not in self._places]
        if not new:
            return
        begin = max((index + 1 for index, page in enumerate(pages) if page == GONE), default=0)
        taken: list[int] = []
        remainders: list[Sequence[int]] = []
        end = len(pages) - len(new)
        for extent, start, stop in self.spans(pages, begin * PAGE_TOKENS, end * PAGE_TOKENS)[::-1]:
            first, last = start // PAGE_TOKENS, stop // PAGE_TOKENS
            if 2 * (last - first) < len(extent.pages):
                break
            taken[:0] = extent.pages[first:last]
            remainders += filter(None, (extent.pages[:first], extent.pages[last:]))
        self._rebuild([taken + new, *remainders])

    def free(self, pages: Collection[int]) -> None:
        for extent in {self._places[page][0] for page in pages if page in self._places}:
            runs = groupby(extent.pages, lambda page: page in pages)
            self._rebuild([list(run) for freed, run in runs if not freed])
            for page in extent.pages:
                if page in pages:
                    del self._places[page]

    def _rebuild(self, groups: Sequence[Sequence[int]]) -> None:
        """Give each group of pages an extent. The extents that they come from are emptied."""
        plans = []
        for pages in groups:
            known = PAGE_TOKENS * sum(page in self._places for page in pages)
            blank = PAGE_TOKENS * len(pages) - known
            plans.append((Extent(tuple(pages)), self.spans(pages, 0, known), blank))
        old = {span.extent for _, spans, _ in plans for span in spans}
        for layer in range(self.layers if plans else 0):
            for extent, spans, blank in plans:
                extent.layers.append(self._joined(layer, spans, blank))
            for extent in old:
                extent.layers[layer] = []
            if old:
                mx.eval([extent.layers[layer] for extent, _, _ in plans])
        mx.eval([extent.layers for extent, _, _ in plans])
        for extent, _, _ in plans:
            self._places |= {page: (extent, index) for index, page in enumerate(extent.pages)}

    def _joined(self, layer: int, spans: list[Span], blank_tokens: int) -> list[mx.array]:
        pieces = [span.read(layer) for span in spans]
        if blank_tokens:
            pieces.append([mx.zeros((1, n, blank_tokens, s), dtype) for n, s, dtype in self._parts])
        if len(pieces) == 1:  # a slice would keep the whole old extent alive
            return [mx.contiguous(part) for part in pieces[0]]
        return [mx.concatenate(parts, axis=2) for parts in zip(*pieces, strict=True)]


def _matching(left: Sequence[int], right: Sequence[int]) -> int:
    length = min(len(left), len(right))
    if left[length - 1] == right[length - 1]:  # a page has one line of predecessors
        return length
    return next(index for index in range(length) if left[index] != right[index])
