"""Finding places for new pages, without moving any other."""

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
    arrangement: SlabLayout
    spare_pages: int
    epoch: int
    in_use: Collection[Slab]  # by the rows that decode
    wraps: bool  # a window's pages take the places that its earlier ones have left

    def place(self, tables: Sequence[Sequence[int]]) -> None:
        places, fresh, outgrown = self.arrangement.places, list[PageRun](), list[PageRun]()
        for table in tables:
            seen = {page for run in fresh + outgrown for page in run.pages}
            new = [p for p in table if p != NULL_BLOCK and p not in places and p not in seen]
            last = next((places[page] for page in reversed(table) if page in places), None)
            if new and not (last and self._append(new, last)):
                (outgrown if last else fresh).append(PageRun(new, len(new)))
        for runs in [*(g for g in by_length(fresh) if not self._join(g)), *by_length(outgrown)]:
            if not self._open(runs):
                for run in runs:
                    self._open([run])

    def _append(self, pages: list[int], last: PageLocation) -> bool:
        slab, lane, number = last
        taken = self.arrangement.lane(slab, lane)
        if self.wraps:
            numbers = sorted(set(range(slab.pages)) - {*taken}, key=lambda n: abs(n - number - 0.6))
        else:
            numbers = list(range(number + 1, slab.pages))
        numbers = numbers[: len(pages)]
        if len(numbers) < len(pages) or not taken.keys().isdisjoint(numbers):
            return False
        for page, number in zip(pages, numbers, strict=True):
            self.arrangement.put(page, PageLocation(slab, lane, number))
        return True

    def _join(self, runs: list[PageRun]) -> bool:
        for slab, lanes in self.arrangement.slabs.items():
            alike = slab in self.in_use and all(are_alike(run.length, slab.pages) for run in runs)
            if alike and len(lanes) + len(runs) <= slab.lanes:
                for run, lane in zip(runs, sorted({*range(slab.lanes)} - {*lanes}), strict=False):
                    self.arrangement.lay(run.pages, slab, lane)
                return True
        return False

    def _open(self, runs: list[PageRun]) -> bool:
        """A slab for one run needs no padding, so that is always allowed."""
        for lanes, pages in shapes_for(runs):
            slab = Slab(self.epoch, runs[0].pages[0], lanes, pages)
            for lane, run in enumerate(runs):
                self.arrangement.lay(run.pages, slab, lane)
            if slab.size == runs[0].length or self.arrangement.overhead <= self.spare_pages:
                return True
            self.arrangement.remove(page for run in runs for page in run.pages)
        return False
