"""The map from pages to their places in slabs. This module holds no tensors.

MLX's attention reads one contiguous array, so pages are kept in slabs. For each layer and part, a
slab is an array of `[lanes, heads, tokens, size]`. A lane holds one sequence's pages, and one
attention call serves all lanes of a slab. Each page has exactly one place, and the
empty places are the padding.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from launcher.memory.model_spec import PAGE_TOKENS
from launcher.memory.padding import PADDING_SHARE

_MORE_LANES = 4  # a new slab gets a quarter more lanes than it needs
_MORE_PAGES = 8  # and an eighth more pages in each lane
_UNLIKE = 4  # a sequence may leave a quarter of its lane empty, or one page


class Slab(NamedTuple):
    """The id and size of a slab.

    (`epoch`, `first_page`) is the id. It is the same in the old and the new layout during a move.
    """

    epoch: int
    first_page: int
    lanes: int
    pages: int  # in each lane

    @property
    def size(self) -> int:
        return self.lanes * self.pages


class PageLocation(NamedTuple):
    """The place of one page."""

    slab: Slab
    lane: int
    number: int  # the page's index within the lane


class Span(NamedTuple):
    """Consecutive tokens of a lane."""

    slab: Slab
    lane: int
    start: int
    stop: int


class PageRun(NamedTuple):
    """Pages that belong in one lane."""

    pages: Sequence[int]
    length: int  # the pages that the lane must have space for


def are_alike(pages: int, lane_pages: int) -> bool:
    """Return whether so many pages fit a lane of `lane_pages`, without wasting much of it."""
    return 0 <= lane_pages - pages <= max(lane_pages // _UNLIKE, 1)


def by_length(runs: Iterable[PageRun]) -> list[list[PageRun]]:
    """Group runs of similar length. Each group keeps the order of `runs`."""
    runs = list(runs)
    longest_of: dict[int, int] = {}  # for each length, the longest in its group
    longest = 0
    for length in sorted({run.length for run in runs}, reverse=True):
        if not are_alike(length, longest):
            longest = length
        longest_of[length] = longest
    return [
        [run for run in runs if longest_of[run.length] == longest]
        for longest in dict.fromkeys(longest_of.values())
    ]


def shapes_for(runs: Sequence[PageRun]) -> list[tuple[int, int]]:
    """Return the (lanes, pages) that a slab for these runs could have, the roomiest first.

    Spare lanes let sequences join, and spare pages let them grow. The last shape has neither.
    """
    lanes = len(runs)
    pages = max(run.length for run in runs)
    max_pages = (1 + PADDING_SHARE) * sum(run.length for run in runs)
    more_lanes = lanes + lanes // _MORE_LANES
    roomy = [(more_lanes, pages + pages // _MORE_PAGES), (more_lanes, pages)]
    affordable = [shape for shape in roomy if shape[0] * shape[1] <= max_pages]
    return list(dict.fromkeys([*affordable, (lanes, pages)]))


class SlabLayout:
    """Where each page lies, in a store of `num_layers` layers."""

    def __init__(self, num_layers: int, places: Mapping[int, PageLocation] | None = None) -> None:
        self._num_layers = num_layers
        self.places: dict[int, PageLocation] = {}
        # For each slab and each lane in use, the page at each index of that lane.
        self.slabs: dict[Slab, dict[int, dict[int, int]]] = {}
        self._stretches: dict[tuple[int, ...], list[tuple[range, PageLocation]]] = {}
        for page, place in (places or {}).items():
            self.put(page, place)

    def copy(self) -> "SlabLayout":
        return SlabLayout(self._num_layers, self.places)

    def padding(self, slab: Slab) -> int:
        """Return the number of empty places in a slab."""
        return slab.size - sum(map(len, self.slabs[slab].values()))

    @property
    def empty_pages(self) -> int:
        return sum(slab.size for slab in self.slabs) - len(self.places)

    @property
    def overhead(self) -> int:
        """The pages of padding, plus space to copy one layer of the largest multi-lane slab."""
        shared = max((slab.size for slab in self.slabs if slab.lanes > 1), default=0)
        return self.empty_pages + self.one_layer(shared)

    def one_layer(self, pages: int) -> int:
        """Return the size of a single layer of so many pages, in whole pages of all layers."""
        return -(-pages // self._num_layers)

    def lane(self, slab: Slab, lane: int) -> dict[int, int]:
        """Return a lane's pages, by their index within it."""
        return self.slabs.get(slab, {}).get(lane, {})

    def put(self, page: int, place: PageLocation) -> None:
        self.places[page] = place
        self.slabs.setdefault(place.slab, {}).setdefault(place.lane, {})[place.number] = page

    def lay(self, pages: Sequence[int], slab: Slab, lane: int, first: int = 0) -> None:
        """Put pages in consecutive places of a lane, from index `first` on."""
        for number, page in enumerate(pages, first):
            self.put(page, PageLocation(slab, lane, number))

    def remove(self, pages: Iterable[int]) -> None:
        """Remove pages, and any lane or slab that becomes empty. Unknown pages are ignored."""
        self._stretches.clear()
        for slab, lane, number in [self.places.pop(page) for page in pages if page in self.places]:
            del self.slabs[slab][lane][number]
            if not self.slabs[slab][lane]:
                del self.slabs[slab][lane]
            if not self.slabs[slab]:
                del self.slabs[slab]

    def set_apart(self, slab: Slab, lanes: Iterable[int], epoch: int) -> None:
        """Give the pages of each of these lanes a slab of their own, with no padding."""
        for pages in [sorted(self.lane(slab, lane).values()) for lane in lanes]:
            self.remove(pages)
            if pages:  # a sequence's page ids ascend with its tokens, so sorting orders them
                self.lay(pages, Slab(epoch, pages[0], 1, len(pages)), 0)

    def most_wasteful(self, spared: Collection[Slab]) -> Slab | None:
        """Return the slab with the most padding among those not `spared` that cost any overhead."""
        costly = [
            slab
            for slab in self.slabs
            if slab not in spared and (slab.lanes > 1 or self.padding(slab))
        ]
        return max(costly, key=lambda slab: (self.padding(slab), slab.size), default=None)

    def spans(self, block_table: Sequence[int], tokens: range) -> list[Span]:
        """Return the spans that hold these token positions of a sequence."""
        spans = []
        key = tuple(block_table)
        if key not in self._stretches:
            self._stretches[key] = list(self._stretches_of(key))
        for stretch, (slab, lane, number) in self._stretches[key]:
            start = max(stretch.start, tokens.start)
            stop = min(stretch.stop, tokens.stop)
            if start < stop:
                shift = number * PAGE_TOKENS - stretch.start
                spans.append(Span(slab, lane, start + shift, stop + shift))
        if sum(span.stop - span.start for span in spans) < len(tokens):
            raise IndexError("a row would reach past its pages")
        return spans

    def _stretches_of(self, block_table: Sequence[int]) -> Iterator[tuple[range, PageLocation]]:
        """Yield the tokens and first place of each run of pages that are adjacent in a lane."""

        def stretch(index: int) -> object:
            place = self.places.get(block_table[index])
            return place and (place.slab, place.lane, place.number - index)

        for is_placed, group in groupby(range(len(block_table)), stretch):
            first, *rest = group
            if is_placed:
                tokens = range(first * PAGE_TOKENS, (first + 1 + len(rest)) * PAGE_TOKENS)
                yield tokens, self.places[block_table[first]]
