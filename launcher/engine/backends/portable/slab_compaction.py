"""Decide which pages to move, so that sequences of similar length take one attention call.

A move is made once the steps that it would have sped up have lost about as much time as it costs.
So moves never dominate, in whatever order requests arrive.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.engine.backends.portable.slab_layout import (
    PageRun,
    Slab,
    SlabLayout,
    are_alike,
    by_length,
    shapes_for,
)
from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.memory.model_spec import PAGE_TOKENS, KVCacheGroup
from launcher.memory.padding import PADDING_SHARE

# What fragmentation costs in each step, in units of copying one page. These are estimates from the
# operations and bytes involved.
_CALL = 1  # a further attention call
_PIECE = 2  # a further lane that one sequence is read from
_UNFUSED_PAGE = 1 / 8  # a page of a sequence that cannot use fused attention
_IDLE_LANE = 1 / 4  # an unused lane that is computed with the batch
_NOTICE_TOKENS = 32  # a lane is lengthened this many tokens before its sequence fills it


class SeqPages(NamedTuple):
    """The pages of one decoding sequence."""

    block_table: Sequence[int]
    grows: bool  # it will soon need another page

    @classmethod
    def at(cls, block_table: Sequence[int], position: int) -> "SeqPages":
        return cls(block_table, position + _NOTICE_TOKENS >= len(block_table) * PAGE_TOKENS)


class Move(NamedTuple):
    """A planned change to another slab layout."""

    target: SlabLayout
    gain: float  # the cost that it saves in each step
    copied_pages: int
    scratch_pages: int  # the part of the padding allowance that the layer in transit takes


@dataclass
class SlabCompactor:
    """Plans one move for the sequences of the current decode batch."""

    current: SlabLayout
    seqs: Sequence[SeqPages]
    pool: KVCacheGroup
    spare_pages: int
    epoch: int

    def __post_init__(self) -> None:
        self._num_readers = Counter(
            page for seq in self.seqs for page in seq.block_table if page != NULL_BLOCK
        )

    def best_move(self) -> Move | None:
        """Return the most useful move that fits the padding allowance, or None."""
        runs = [run for seq in self.seqs if (run := self._unshared_run(seq)).pages]
        groups = by_length(runs)
        # Even without padding to spare, a scattered sequence can be put in one lane: all of it,
        # or the pages outside its first lane.
        for pages, _ in (run for run in runs if len(self._lanes(run.pages)) > 1):
            later = [page for page in pages if self._lanes([page]) != self._lanes(pages[:1])]
            groups += [[PageRun(pages, len(pages))], [PageRun(later, len(later))]]
        gains = [(self._loss(group), group) for group in groups]
        gains.sort(key=_priority)
        moves = (
            self._move_if_affordable(option, group, gain)
            for gain, group in gains
            if gain
            for option in self._candidate_layouts(group)
        )
        return next(filter(None, moves), None)

    def _unshared_run(self, seq: SeqPages) -> PageRun:
        """Return the pages that only this sequence reads, and the lane length that they need.

        Shared pages are never moved.
        """
        pages = [page for page in seq.block_table if self._num_readers[page] == 1]
        length = len(pages) + int(seq.grows)
        if self.pool.window:
            has_slid = NULL_BLOCK in seq.block_table
            length = min(length + int(has_slid), self.pool.most_pages(2**40, 1))
        return PageRun(pages, max(length, len(pages)))

    def _lanes(self, pages: Sequence[int]) -> set[tuple[Slab, int]]:
        """Return the slabs and lanes that now hold these pages."""
        return {self.current.places[page][:2] for page in pages}

    def _loss(self, group: list[PageRun]) -> float:
        """Estimate what each step loses because these runs are not side by side in one slab."""
        loss = 0.0
        used_lanes = dict[Slab, list[int]]()
        for run in group:
            slab, lane, _ = self.current.places[run.pages[-1]]
            used_lanes.setdefault(slab, []).append(lane)
            pieces = len(self._lanes(run.pages)) - 1
            if run.length > slab.pages:  # its next page will be in another lane
                pieces += 1
            if pieces:
                loss += _PIECE * pieces + _UNFUSED_PAGE * run.length
        idle = sum(max(lanes) - min(lanes) + 1 for lanes in used_lanes.values()) - len(group)
        idle_loss = _IDLE_LANE * idle if idle > len(group) else 0.0
        return loss + _CALL * (len(used_lanes) - 1) + idle_loss

    def _candidate_layouts(self, group: list[PageRun]) -> Iterator[SlabLayout]:
        """Yield layouts with the group in one slab, the cheapest first.

        The cheapest is the slab that already holds most of the group, as those pages stay.
        """
        places = self.current.places
        longest = max(run.length for run in group)
        home = Counter(places[run.pages[0]].slab for run in group).most_common(1)[0][0]
        if len(group) <= home.lanes <= 2 * len(group) and are_alike(longest, home.pages):
            outside = [
                run for run in group if {slab for slab, _ in self._lanes(run.pages)} != {home}
            ]
            target = self.current.copy()
            target.remove(page for run in outside for page in run.pages)
            free = [lane for lane in range(home.lanes) if not self._is_read(target, home, lane)]
            if 0 < len(outside) <= len(free):
                target.set_apart(home, free[: len(outside)], self.epoch)
                for run, lane in zip(outside, free, strict=False):
                    target.lay(run.pages, home, lane)
                yield target
        for lanes, pages in shapes_for(group):
            target = self.current.copy()
            slab = Slab(self.epoch, group[0].pages[0], lanes, pages)
            target.remove(page for run in group for page in run.pages)
            for lane, run in enumerate(group):
                target.lay(run.pages, slab, lane)
            yield target

    def _is_read(self, slab_layout: SlabLayout, slab: Slab, lane: int) -> bool:
        """Return whether a sequence of the batch reads any page in this lane."""
        return any(page in self._num_readers for page in slab_layout.lane(slab, lane).values())

    def _move_if_affordable(
        self, target: SlabLayout, group: list[PageRun], gain: float
    ) -> Move | None:
        """Trim the padding of `target`, and return the move to it if that fits the allowance.

        Padding goes first from the slabs that the group leaves, and then from idle slabs.
        """
        current = self.current
        moved_pages = [page for run in group for page in run.pages]
        homes = {target.places[page].slab for page in moved_pages}
        for slab in ({slab for slab, _ in self._lanes(moved_pages)} - homes) & target.slabs.keys():
            busy = slab.lanes > 1 and any(
                self._is_read(target, slab, lane) for lane in target.slabs[slab]
            )
            if not busy and slab.size > (1 + PADDING_SHARE) * (slab.size - target.padding(slab)):
                target.set_apart(slab, list(target.slabs[slab]), self.epoch)
        while target.overhead > self.spare_pages:
            if not (
                idle := target.most_wasteful(
                    {target.places[page].slab for page in self._num_readers}
                )
            ):
                return None
            target.set_apart(idle, list(target.slabs[idle]), self.epoch)
        copied_pages = sum(place != current.places[page] for page, place in target.places.items())
        new_pages = max(
            sum(slab.size for slab in target.slabs if slab not in current.slabs), copied_pages
        )
        # The memory for activations already covers two layers of the longest sequence.
        scratch_pages = target.one_layer(
            max(new_pages - 2 * max(len(seq.block_table) for seq in self.seqs), 0)
        )
        fits = max(current.empty_pages, target.empty_pages) + scratch_pages <= self.spare_pages
        return Move(target, gain, copied_pages, scratch_pages) if fits else None


def _priority(candidate: tuple[float, list[PageRun]]) -> tuple[bool, float]:
    """Sort groups of several sequences first, and then by the highest gain for each page moved."""
    gain, group = candidate
    return len(group) == 1, -gain / sum(run.length for run in group)
