"""Where each page lies, on paper.

Stock attention reads one array, so pages lie in slabs: for each layer and part, an array of
`[lanes, heads, tokens, size]`. A lane holds one sequence's pages, and one call serves all the lanes
of a slab. Each page has exactly one place. The empty places are the padding.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from launcher.memory.model_spec import PAGE_TOKENS
from launcher.memory.padding import PADDING_SHARE

_MORE_LANES, _MORE_PAGES = 4, 8  # a new slab is larger than it must be by these parts
_UNLIKE = 4  # a sequence may leave this part of a lane empty, or one page


class Slab(NamedTuple):
    epoch: int  # this and the next name it, alike in every arrangement that makes it
    first_page: int
    lanes: int
    pages: int  # of each lane

    @property
    def size(self) -> int:
        return self.lanes * self.pages


class PageLocation(NamedTuple):
    slab: Slab
    lane: int
    number: int


class Span(NamedTuple):
    """Consecutive tokens of a lane."""

    slab: Slab
    lane: int
    start: int
    stop: int


class PageRun(NamedTuple):
    """Pages that belong in one lane."""

    pages: Sequence[int]
    length: int  # that the lane must have, in pages


def are_alike(pages: int, lane_pages: int) -> bool:
    return 0 <= lane_pages - pages <= max(lane_pages // _UNLIKE, 1)


def by_length(runs: Iterable[PageRun]) -> list[list[PageRun]]:
    """Groups of like length, each in the order given."""
    runs, tops = list(runs), dict[int, int]()
    top = 0
    for length in sorted({run.length for run in runs}, reverse=True):
        tops[length] = top = top if are_alike(length, top) else length
    return [[r for r in runs if tops[r.length] == top] for top in dict.fromkeys(tops.values())]


def shapes_for(runs: Sequence[PageRun]) -> list[tuple[int, int]]:
    """The lanes and pages of a slab for them: first with room to join and to grow, last without."""
    lanes, pages = len(runs), max(run.length for run in runs)
    most, wider = (1 + PADDING_SHARE) * sum(r.length for r in runs), lanes + lanes // _MORE_LANES
    roomy = [(wider, pages + pages // _MORE_PAGES), (wider, pages)]
    return list(dict.fromkeys([*((a, b) for a, b in roomy if a * b <= most), (lanes, pages)]))


class SlabLayout:
    def __init__(self, layers: int, places: Mapping[int, PageLocation] | None = None) -> None:
        self._layers = layers
        self.places: dict[int, PageLocation] = {}
        self.slabs: dict[Slab, dict[int, dict[int, int]]] = {}  # lanes in use, and their pages
        self._stretches: dict[tuple[int, ...], list[tuple[range, PageLocation]]] = {}
        for page, place in (places or {}).items():
            self.put(page, place)

    def copy(self) -> "SlabLayout":
        return SlabLayout(self._layers, self.places)

    def padding(self, slab: Slab) -> int:
        return slab.size - sum(map(len, self.slabs[slab].values()))

    @property
    def empty_pages(self) -> int:
        return sum(slab.size for slab in self.slabs) - len(self.places)

    @property
    def overhead(self) -> int:
        """The padding, and room to copy one layer of a slab that has several lanes, in pages."""
        shared = max((slab.size for slab in self.slabs if slab.lanes > 1), default=0)
        return self.empty_pages + self.one_layer(shared)

    def one_layer(self, pages: int) -> int:
        return -(-pages // self._layers)

    def lane(self, slab: Slab, lane: int) -> dict[int, int]:
        return self.slabs.get(slab, {}).get(lane, {})

    def put(self, page: int, place: PageLocation) -> None:
        self.places[page] = place
        self.slabs.setdefault(place.slab, {}).setdefault(place.lane, {})[place.number] = page

    def lay(self, pages: Sequence[int], slab: Slab, lane: int, first: int = 0) -> None:
        for number, page in enumerate(pages, first):
            self.put(page, PageLocation(slab, lane, number))

    def remove(self, pages: Iterable[int]) -> None:
        self._stretches.clear()
        for slab, lane, number in [self.places.pop(p) for p in pages if p in self.places]:
            del self.slabs[slab][lane][number]
            if not self.slabs[slab][lane]:
                del self.slabs[slab][lane]
            if not self.slabs[slab]:
                del self.slabs[slab]

    def set_apart(self, slab: Slab, lanes: Iterable[int], epoch: int) -> None:
        """Give the pages of each of these lanes a slab of their own, with no padding."""
        for pages in [sorted(self.lane(slab, lane).values()) for lane in lanes]:
            self.remove(pages)
            if pages:  # a sequence's pages are numbered in its order
                self.lay(pages, Slab(epoch, pages[0], 1, len(pages)), 0)

    def most_wasteful(self, spared: Collection[Slab]) -> Slab | None:
        costly = [s for s in self.slabs if s not in spared and (s.lanes > 1 or self.padding(s))]
        return max(costly, key=lambda slab: (self.padding(slab), slab.size), default=None)

    def spans(self, table: Sequence[int], tokens: range) -> list[Span]:
        """Where these tokens of a sequence are."""
        spans, key = [], tuple(table)
        if key not in self._stretches:
            self._stretches[key] = list(self._stretches_of(key))
        for held, (slab, lane, number) in self._stretches[key]:
            start, stop = max(held.start, tokens.start), min(held.stop, tokens.stop)
            if start < stop:
                shift = number * PAGE_TOKENS - held.start
                spans.append(Span(slab, lane, start + shift, stop + shift))
        if sum(span.stop - span.start for span in spans) < len(tokens):
            raise IndexError("a row would reach past its pages")
        return spans

    def _stretches_of(self, table: Sequence[int]) -> Iterator[tuple[range, PageLocation]]:
        def stretch(index: int) -> object:
            place = self.places.get(table[index])
            return place and (place.slab, place.lane, place.number - index)

        for held, group in groupby(range(len(table)), stretch):
            first, *rest = group
            if held:
                tokens = range(first * PAGE_TOKENS, (first + 1 + len(rest)) * PAGE_TOKENS)
                yield tokens, self.places[table[first]]
