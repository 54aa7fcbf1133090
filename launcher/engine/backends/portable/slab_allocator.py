"""Find places in slabs for new pages, without moving any existing page."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from launcher.engine.backends.portable.slab_layout import (
    PageLocation,
    PageRun,
    Slab,
    SlabLayout,
    are_alike,
    by_length,
    shapes_for,
)
from launcher.engine.protocol.scheduler_output import NULL_BLOCK


@dataclass
class SlabAllocator:
    """Adds pages to a slab layout, within an allowance of `spare_pages` for padding."""

    slab_layout: SlabLayout
    spare_pages: int
    epoch: int
    in_use: Collection[Slab]  # the slabs that decoding sequences write to
    wraps: bool  # a sliding window's new pages may reuse the places of its expired ones

    def place(self, block_tables: Sequence[Sequence[int]]) -> None:
        """Place the new pages of these block tables.

        Pages go after their sequence's last page if its lane has space. A sequence with no page yet
        may take a free lane of a slab in use. All others get new slabs.
        """
        places = self.slab_layout.places
        fresh = list[PageRun]()
        outgrown = list[PageRun]()
        for block_table in block_tables:
            seen = {page for run in fresh + outgrown for page in run.pages}
            new_pages = [
                page
                for page in block_table
                if page != NULL_BLOCK and page not in places and page not in seen
            ]
            last = next((places[page] for page in reversed(block_table) if page in places), None)
            if new_pages and not (last and self._append_to_lane(new_pages, last)):
                (outgrown if last else fresh).append(PageRun(new_pages, len(new_pages)))
        unplaced = [group for group in by_length(fresh) if not self._join_slab(group)]
        for runs in unplaced + by_length(outgrown):
            if not self._open_slab(runs):
                for run in runs:
                    self._open_slab([run])

    def _append_to_lane(self, pages: list[int], last: PageLocation) -> bool:
        """Put pages in the lane of the sequence's `last` page. Return False if they do not fit."""
        slab, lane, number = last
        taken = self.slab_layout.lane(slab, lane)
        if self.wraps:
            # Nearest to the last page first. Of two that are equally near, the later one wins.
            free = set(range(slab.pages)) - {*taken}
            numbers = sorted(free, key=lambda place: abs(place - number - 0.6))
        else:
            numbers = list(range(number + 1, slab.pages))
        numbers = numbers[: len(pages)]
        if len(numbers) < len(pages) or not taken.keys().isdisjoint(numbers):
            return False
        for page, number in zip(pages, numbers, strict=True):
            self.slab_layout.put(page, PageLocation(slab, lane, number))
        return True

    def _join_slab(self, runs: list[PageRun]) -> bool:
        """Put all runs in free lanes of one slab in use. Return False if no slab suits them."""
        for slab, lanes in self.slab_layout.slabs.items():
            alike = slab in self.in_use and all(are_alike(run.length, slab.pages) for run in runs)
            if alike and len(lanes) + len(runs) <= slab.lanes:
                free_lanes = sorted({*range(slab.lanes)} - {*lanes})
                for run, lane in zip(runs, free_lanes, strict=False):
                    self.slab_layout.lay(run.pages, slab, lane)
                return True
        return False

    def _open_slab(self, runs: list[PageRun]) -> bool:
        """Put the runs in one new slab. Return False if its padding exceeds the allowance.

        This always succeeds for a single run, which needs no padding.
        """
        for lanes, pages in shapes_for(runs):
            slab = Slab(self.epoch, runs[0].pages[0], lanes, pages)
            for lane, run in enumerate(runs):
                self.slab_layout.lay(run.pages, slab, lane)
            if slab.size == runs[0].length or self.slab_layout.overhead <= self.spare_pages:
                return True
            self.slab_layout.remove(page for run in runs for page in run.pages)
        return False
